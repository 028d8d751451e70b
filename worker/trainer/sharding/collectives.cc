#include "worker/trainer/sharding/collectives.h"

#include "common/rank_process.h"
#include "common/spec.h"
#include "worker/trainer/activity.h"
#include "worker/trainer/device/cuda.h"
#include "worker/trainer/sharding/gloo_backend.h"

namespace ballast {
namespace {

// Hangs are for the agent to find, since it can name the rank and c10d cannot.
const std::chrono::milliseconds kTimeout = absl::ToChronoMilliseconds(2 * kLongestHangTimeout);

}  // namespace

template <typename Call>
void Collectives::Guarded(const Call& call) {
  EnterCollective();
  waits_.Start();
  try {
    call();
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    throw PeerLost(error.what_without_backtrace());
  } catch (const std::exception& error) {
    throw PeerLost(error.what());
  }
  waits_.Stop();
}

Collectives::Collectives(const v1::RankCommand::Start& start, at::Device device)
    : device_(device), waits_(device) {
  const int ranks = start.assignment().spec().resources().ranks();
  c10d::TCPStoreOptions options;
  options.port = static_cast<uint16_t>(start.rendezvous_port());
  options.isServer = start.rank() == 0;
  options.waitWorkers = false;
  options.timeout = kTimeout;
  // The agent bound it, so no other process can take the port in between.
  if (options.isServer) options.masterListenFd = kRendezvousFd;
  Guarded([&] {
    const auto store = c10::make_intrusive<c10d::TCPStore>(start.rendezvous_address(), options);
    backend_ = (device.is_cpu() ? MakeGlooBackend : MakeNcclBackend)(store, start.rank(), ranks,
                                                                     start.address(), kTimeout);
  });
}

void Collectives::AllGather(at::Tensor full) {
  std::vector<at::Tensor> parts = full.chunk(size());
  Guarded([&] {
    if (!device_.is_cpu()) {
      backend_->_allgather_base(full, parts[rank()])->wait();
      return;
    }
    // Gloo's own all-gather goes through a second buffer of the full size.
    std::vector<c10::intrusive_ptr<c10d::Work>> sent;
    for (int root = 0; root < size(); ++root) {
      std::vector<at::Tensor> part = {parts[root]};
      c10d::BroadcastOptions options;
      options.rootRank = root;
      sent.push_back(backend_->broadcast(part, options));
    }
    for (const auto& work : sent) work->wait();
  });
}

void Collectives::ReduceScatterInto(const at::Tensor& shard, at::Tensor full) {
  if (!device_.is_cpu()) {
    at::Tensor sum = at::empty_like(shard);
    Guarded([&] { backend_->_reduce_scatter_base(sum, full)->wait(); });
    shard.add_(sum);
    return;
  }
  if (size() == 1) {
    shard.add_(full);
    return;
  }
  // Twice as fast as Gloo's own reduce-scatter, and always summed in rank order.
  at::Tensor parts = at::empty_like(full);
  std::vector<int64_t> equal_sizes;
  Guarded([&] { backend_->alltoall_base(parts, full, equal_sizes, equal_sizes)->wait(); });
  for (const at::Tensor& part : parts.chunk(size())) shard.add_(part);
  // Gloo's thread holds a reference for a moment longer, which would make peak memory a race.
  ReleaseStorage(parts);
}

at::Tensor Collectives::GatherRows(const at::Tensor& mine) {
  const at::Tensor all = mine.to(device_).repeat({size()});
  AllGather(all);
  return all.cpu().view({size(), -1});
}

std::vector<std::vector<double>> Collectives::Exchange(const std::vector<double>& mine) {
  std::vector<std::vector<double>> rows;
  for (const at::Tensor& row : GatherRows(at::tensor(mine, at::kDouble)).unbind()) {
    rows.emplace_back(row.data_ptr<double>(), row.data_ptr<double>() + row.numel());
  }
  return rows;
}

std::vector<std::string> Collectives::ExchangeText(const std::string& mine) {
  constexpr int64_t kBytes = 2048;
  const at::Tensor padded = at::zeros({kBytes + 1}, at::kByte);
  mine.copy(static_cast<char*>(padded.data_ptr()), kBytes);
  std::vector<std::string> texts;
  for (const at::Tensor& row : GatherRows(padded).unbind()) {
    texts.emplace_back(static_cast<const char*>(row.data_ptr()));
  }
  return texts;
}

absl::Status Collectives::Agree(const absl::Status& mine) {
  for (const std::string& error : ExchangeText(std::string(mine.message()))) {
    if (!error.empty()) return absl::UnavailableError(error);
  }
  return absl::OkStatus();
}

void ReleaseStorage(const at::Tensor& tensor) {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap(c10::DataPtr(nullptr, tensor.device()));
  storage.set_nbytes(0);
}

void ReallocateStorage(const at::Tensor& tensor) {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap(storage.allocator()->allocate(tensor.nbytes()));
  storage.set_nbytes(tensor.nbytes());
}

}  // namespace ballast
