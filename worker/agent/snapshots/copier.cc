#include "worker/agent/snapshots/copier.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include "common/base/proto_json.h"
#include "common/base/units.h"
#include "common/checkpoint/snapshot_slot.h"
#include "worker/agent/snapshots/shard_exchange.h"

namespace ballast {
namespace {

constexpr int kLookMilliseconds = 5;
// Snapshots wait for their copies, so slower ones would make a rank's crash cost more than this.
constexpr absl::Duration kLongestCopy = absl::Minutes(1);
constexpr absl::Duration kFirstRest = absl::Milliseconds(50);
constexpr absl::Duration kLongestRest = absl::Minutes(10);
// A peer that is starting or has died fails for less than this.
constexpr absl::Duration kWarningRest = absl::Seconds(3);
constexpr absl::Duration kReportInterval = absl::Seconds(1);

}  // namespace

struct SnapshotCopier::Shared {
  v1::Task task;
  std::string secret;
  int64_t bytes_per_second = 0;
  ServerLink& link;
  Background& background;
  // Two for each rank.
  std::vector<Fd> slots = {};
  std::atomic<int> reported_step = 0;
  std::atomic<bool> over = false;
  std::atomic<bool> warned = false;
  std::mutex mutex = {};
  // By rank.
  std::vector<v1::SafeState> copied = {};
  int told_step = 0;
  absl::Time told_time = absl::InfinitePast();

  bool IsOver() const { return over || background.stopping(); }

  void Tell(v1::Report report) const {
    report.set_job_id(task.job_id());
    report.set_task(task.number());
    link.Send(std::move(report));
  }

  void TellCopied() {
    const std::scoped_lock lock(mutex);
    const v1::SafeState& oldest = *std::ranges::min_element(copied, {}, &v1::SafeState::step);
    if (oldest.step() <= told_step || SteadyNow() - told_time < kReportInterval) return;
    told_step = oldest.step();
    told_time = SteadyNow();
    v1::Report report;
    *report.mutable_copied() = oldest;
    Tell(std::move(report));
  }
};

class SnapshotCopier::RankCopier {
 public:
  RankCopier(Shared& shared, int index) : shared_(shared), index_(index) {}

  void Run() {
    while (!shared_.IsOver()) {
      // The peer never speaks first, so this wakes early only if it has gone.
      pollfd watched{.fd = channel_ ? channel_->fd() : -1, .events = POLLIN, .revents = 0};
      if (poll(&watched, 1, kLookMilliseconds) > 0) Recover(Reconnect());
      for (const int slot : {0, 1}) {
        if (HasChanged(slot)) Recover(Copy(slot));
      }
      if (index_ == 0) shared_.TellCopied();
    }
  }

 private:
  SnapshotSlot Slot(int slot) const {
    return SnapshotSlot(shared_.slots[(2 * index_) + slot].get());
  }

  // Far cheaper than parsing its record.
  bool HasChanged(int slot) {
    std::string start(1024, '\0');
    return pread(Slot(slot).fd(), start.data(), start.size(), 0) > 0 &&
           std::exchange(starts_.at(slot), start) != start;
  }

  absl::Status Reconnect() {
    channel_.reset();
    const v1::Task& task = shared_.task;
    absl::StatusOr<PeerChannel> opened =
        PeerChannel::Open(task.copy_to(), task.job_id(), shared_.secret);
    if (absl::IsFailedPrecondition(opened.status())) {
      v1::Report report;
      report.set_peer_refused(task.copy_to().node());
      shared_.Tell(std::move(report));
    }
    ASSIGN_OR_RETURN(channel_, std::move(opened));
    if (const uint64_t rate = shared_.bytes_per_second / task.devices_size(); rate > 0) {
      setsockopt(channel_->fd(), SOL_SOCKET, SO_MAX_PACING_RATE, &rate, sizeof rate);
    }
    return absl::OkStatus();
  }

  absl::Status Copy(int index) {
    const SnapshotSlot slot = Slot(index);
    const std::optional<v1::Snapshot> snapshot = slot.Read();
    if (!snapshot) return absl::OkStatus();
    const v1::Task& task = shared_.task;
    const int step = snapshot->state().step();
    const absl::Time began = SteadyNow();
    v1::SafeState safe;
    safe.set_step(step);
    *safe.mutable_time() = ToProto(absl::Now());
    v1::PeerRequest::Copy copy;
    *copy.mutable_snapshot() = *snapshot;
    copy.set_shard(task.first_rank() + index_);
    copy.set_slot(index);
    copy.set_bytes(slot.ShardBytes());
    copy.set_on_gpus(task.train().layout().device() == "cuda");
    if (copy.shard() == 0) {
      while (shared_.reported_step < step && SteadyNow() - began < absl::Seconds(1)) {
        absl::SleepFor(absl::Milliseconds(1));
      }
      const auto rows = shared_.link.UnacknowledgedRows(task.job_id(), task.number());
      copy.mutable_relayed()->Assign(rows.begin(), rows.end());
    }
    if (!channel_) RETURN_IF_ERROR(Reconnect());
    const absl::Status sent = SendCopy(*channel_, copy, slot.fd(), [&](int64_t /*bytes*/) {
      if (shared_.IsOver()) return absl::CancelledError();
      if (SteadyNow() - began < kLongestCopy) return absl::OkStatus();
      return absl::DeadlineExceededError("one takes more than " + FormatSpan(kLongestCopy));
    });
    if (absl::IsAborted(sent)) return absl::OkStatus();
    RETURN_IF_ERROR(sent);
    rest_ = kFirstRest;
    {
      const std::scoped_lock lock(shared_.mutex);
      if (step > shared_.copied[index_].step()) shared_.copied[index_] = safe;
    }
    slot.NoteCopied(step);
    return absl::OkStatus();
  }

  // After a failure, lets the ranks go on without copies for a while.
  void Recover(const absl::Status& status) {
    if (status.ok() || shared_.IsOver()) return;
    channel_.reset();
    if (absl::IsDeadlineExceeded(status)) rest_ = kLongestRest;
    if ((rest_ >= kWarningRest || absl::IsResourceExhausted(status)) &&
        !shared_.warned.exchange(true)) {
      v1::Report report;
      v1::Event& event = *report.mutable_from_rank()->mutable_report()->mutable_event();
      event.set_kind(v1::Event::WARNING);
      event.set_step(shared_.reported_step);
      event.set_message(
          absl::StrCat("Snapshots cannot be copied to ", shared_.task.copy_to().node(), ": ",
                       AsUtf8(status.message()),
                       ". Meanwhile the loss of a node goes back to the last checkpoint."));
      shared_.Tell(std::move(report));
    }
    for (const int slot : {0, 1}) Slot(slot).ExpectCopies(false);
    Sleep(SteadyNow() + std::exchange(rest_, std::min(2 * rest_, kLongestRest)));
    starts_ = {};
  }

  void Sleep(absl::Time until) const {
    while (!shared_.IsOver() && SteadyNow() < until) {
      absl::SleepFor(std::min(until - SteadyNow(), absl::Milliseconds(20)));
    }
  }

  Shared& shared_;
  int index_;
  std::optional<PeerChannel> channel_;
  // Of each slot, as it was last seen.
  std::array<std::string, 2> starts_;
  absl::Duration rest_ = kFirstRest;
};

SnapshotCopier::SnapshotCopier(const v1::Task& task, const std::string& secret,
                               int64_t bytes_per_second, const SnapshotStore& store,
                               ServerLink& link, Background& background)
    : shared_(std::make_shared<Shared>(task, secret, bytes_per_second, link, background)) {
  shared_->reported_step = task.train().snapshot().state().step();
  shared_->copied.resize(task.devices_size());
  for (int index = 0; index < task.devices_size(); ++index) {
    for (const int slot : store.SlotsOf(task.job_id(), index)) {
      shared_->slots.emplace_back(fcntl(slot, F_DUPFD_CLOEXEC, 0));
      SnapshotSlot(slot).ExpectCopies(true);
    }
  }
  for (int index = 0; index < task.devices_size(); ++index) {
    background.Run([shared = shared_, index] { RankCopier(*shared, index).Run(); });
  }
}

SnapshotCopier::~SnapshotCopier() { shared_->over = true; }

void SnapshotCopier::NoteReported(int step) { shared_->reported_step = step; }

bool SnapshotCopier::IsBehind() const {
  return std::ranges::any_of(shared_->slots,
                             [](const Fd& slot) { return SnapshotSlot(slot.get()).AwaitsCopy(); });
}

}  // namespace ballast
