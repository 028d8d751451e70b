#include "worker/trainer/sharding/collectives.h"

#include <random>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "common/job/spec.h"
#include "worker/trainer/base/activity.h"
#include "worker/trainer/device/cuda.h"
#include "worker/trainer/sharding/gloo_backend.h"
#include "worker/trainer/sharding/rendezvous.h"

namespace ballast {
namespace {

// Hangs are for the agent to find, since it can name the rank and c10d cannot.
const std::chrono::milliseconds kTimeout = absl::ToChronoMilliseconds(2 * kLongestHangTimeout);

}  // namespace

template <typename Call>
void Collectives::Guarded(bool on_host, const Call& call) {
  EnterCollective();
  WaitClock& waits = on_host ? host_waits_ : device_waits_;
  waits.Start();
  try {
    call();
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    throw PeerLost(error.what_without_backtrace());
  } catch (const std::exception& error) {
    throw PeerLost(error.what());
  }
  waits.Stop();
}

Collectives::Collectives(const v1::RankCommand::Start& start, at::Device device)
    : device_waits_(device) {
  const int ranks = start.assignment().spec().resources().ranks();
  Guarded(true, [&] {
    const auto store = JoinRendezvous(start, kTimeout);
    gloo_ = MakeGlooBackend(store, start.rank(), ranks, start.address(), kTimeout);
    CheckPeers(*store);
    if (device.is_cpu()) return;
    nccl_ = MakeNcclBackend(c10::make_intrusive<c10d::PrefixStore>("nccl", store), start.rank(),
                            ranks, kTimeout);
  });
  if (!nccl_) return;
  // NCCL connects and takes its memory at the first call of each kind, which must come before the
  // model takes the rest.
  const at::Tensor whole = at::zeros({ranks}, at::device(device));
  FinishGather(StartGather(whole));
  Finish(StartReduce(whole));
}

// Gloo takes whoever connects first for the peer that it expects.
void Collectives::CheckPeers(c10d::Store& store) {
  std::random_device random;
  const std::string mine = absl::StrCat(random(), random(), random(), random());
  store.set(absl::StrCat("proof/", rank()), mine);
  for (int peer = 0; const std::string& shown : ExchangeText(mine)) {
    TORCH_CHECK(shown == store.get_to_str(absl::StrCat("proof/", peer)),
                "something else has connected as rank ", peer);
    ++peer;
  }
}

Collectives::Pending& Collectives::Begin(const at::Tensor& whole) {
  Pending& pending = pending_[++last_ticket_];
  pending.on_host = whole.is_cpu();
  return pending;
}

// Gloo's own collectives copy through buffers of the full size, and take twice as long.
void Collectives::Trade(int peer, const at::Tensor& sent, const at::Tensor& received,
                        Pending& pending) {
  const auto tag = static_cast<int>(last_ticket_ % kTags);
  std::vector<at::Tensor> one = {received};
  pending.works.push_back(gloo_->recv(one, peer, tag));
  one = {sent};
  pending.works.push_back(gloo_->send(one, peer, tag));
}

Collectives::Pending Collectives::Finish(Ticket ticket) {
  const Pending& pending = pending_.at(ticket);
  Guarded(pending.on_host, [&] {
    for (const auto& work : pending.works) work->wait();
  });
  return std::move(pending_.extract(ticket).mapped());
}

Collectives::Ticket Collectives::StartGather(const at::Tensor& whole) {
  std::vector<at::Tensor> parts = whole.chunk(size());
  Pending& pending = Begin(whole);
  Guarded(true, [&] {
    at::Tensor all = whole;
    if (!pending.on_host)
      return pending.works.push_back(nccl_->_allgather_base(all, parts[rank()]));
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank()) Trade(peer, parts[rank()], parts[peer], pending);
    }
  });
  return last_ticket_;
}

void Collectives::FinishGather(Ticket ticket) { Finish(ticket); }

Collectives::Ticket Collectives::StartReduce(const at::Tensor& whole) {
  std::vector<at::Tensor> parts = whole.chunk(size());
  Pending& pending = Begin(whole);
  pending.terms = {parts[rank()]};
  Guarded(true, [&] {
    at::Tensor all = whole;
    if (!pending.on_host) {
      return pending.works.push_back(nccl_->_reduce_scatter_base(parts[rank()], all));
    }
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      Trade(peer, parts[peer], pending.terms.emplace_back(at::empty_like(parts[peer])), pending);
    }
  });
  return last_ticket_;
}

void Collectives::FinishReduce(Ticket ticket, at::Tensor sum, bool adds) {
  const std::vector<at::Tensor> terms = Finish(ticket).terms;
  size_t done = 0;
  if (sum.data_ptr() == terms[0].data_ptr()) {
    done = 1;
  } else if (!adds) {
    done = std::min<size_t>(2, terms.size());
    done == 2 ? at::add_out(sum, terms[0], terms[1]) : sum.copy_(terms[0]);
  }
  for (; done < terms.size(); ++done) sum.add_(terms[done]);
}

void Collectives::Send(int peer, const at::Tensor& tensor) {
  std::vector<at::Tensor> one = {tensor};
  Guarded(true, [&] { gloo_->send(one, peer, kTags)->wait(); });
}

void Collectives::Receive(int peer, const at::Tensor& tensor) {
  std::vector<at::Tensor> one = {tensor};
  Guarded(true, [&] { gloo_->recv(one, peer, kTags)->wait(); });
}

at::Tensor Collectives::GatherRows(const at::Tensor& mine) {
  const at::Tensor all = mine.repeat({size()});
  FinishGather(StartGather(all));
  return all.view({size(), -1});
}

std::vector<std::vector<double>> Collectives::Exchange(const std::vector<double>& mine) {
  std::vector<std::vector<double>> rows;
  for (const at::Tensor& row : GatherRows(at::tensor(mine, at::kDouble)).unbind()) {
    rows.emplace_back(row.data_ptr<double>(), row.data_ptr<double>() + row.numel());
  }
  return rows;
}

std::vector<std::string> Collectives::ExchangeText(const std::string& mine, int64_t bytes) {
  const at::Tensor padded = at::zeros({bytes + 1}, at::kByte);
  mine.copy(static_cast<char*>(padded.data_ptr()), bytes);
  std::vector<std::string> texts;
  for (const at::Tensor& row : GatherRows(padded).unbind()) {
    texts.emplace_back(static_cast<const char*>(row.data_ptr()));
  }
  return texts;
}

absl::Status Collectives::Agree(const absl::Status& mine) {
  const std::string code(mine.ok() ? 0 : 1, static_cast<char>(mine.code()));
  for (const std::string& error : ExchangeText(absl::StrCat(code, mine.message()))) {
    if (!error.empty()) return {static_cast<absl::StatusCode>(error[0]), error.substr(1)};
  }
  return absl::OkStatus();
}

}  // namespace ballast
