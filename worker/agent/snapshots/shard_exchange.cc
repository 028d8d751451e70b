#include "worker/agent/snapshots/shard_exchange.h"

#include <fcntl.h>
#include <sys/sendfile.h>

#include "absl/time/clock.h"
#include "common/base/units.h"
#include "common/checkpoint/snapshot_slot.h"

namespace ballast {
namespace {

constexpr int64_t kShardOffset = SnapshotSlot::kRecordBytes;
// A holder may get its orders after us.
constexpr absl::Duration kFetchPatience = absl::Seconds(15);

absl::Status WriteOut(const SnapshotSlot& slot, const File& file) {
  const off_t end = kShardOffset + slot.ShardBytes();
  for (off_t offset = kShardOffset; offset < end;) {
    if (sendfile(file.fd(), slot.fd(), &offset, end - offset) <= 0)
      return Errno(file.path().native());
  }
  return absl::OkStatus();
}

absl::Status FetchFrom(const v1::Peer& holder, const std::string& job, const std::string& secret,
                       const v1::PeerRequest& request, const File& file, const Meter& meter) {
  ASSIGN_OR_RETURN(PeerChannel channel, PeerChannel::Open(holder, job, secret));
  ASSIGN_OR_RETURN(const v1::PeerAnswer answer, channel.Ask(request, meter));
  return channel.ReceiveBytes(file.fd(), 0, answer.bytes(), meter);
}

}  // namespace

absl::Status SendCopy(PeerChannel& channel, const v1::PeerRequest::Copy& copy, int slot,
                      const Meter& meter) {
  v1::PeerRequest request;
  *request.mutable_copy() = copy;
  ASSIGN_OR_RETURN(const v1::PeerAnswer answer, channel.Ask(request, meter));
  if (!answer.wanted()) return absl::OkStatus();
  RETURN_IF_ERROR(channel.SendBytes(
      slot, kShardOffset, copy.bytes(), [&] { return SnapshotSlot(slot).Holds(copy.snapshot()); },
      meter));
  return channel.AwaitAnswer(meter).status();
}

absl::Status TakeCopy(PeerChannel& channel, const v1::PeerRequest::Copy& copy, SnapshotStore& store,
                      const Meter& meter) {
  absl::StatusOr<SnapshotStore::Memory> memory = store.BeginCopy(channel.job(), copy);
  v1::PeerAnswer answer;
  answer.set_wanted(memory.ok() && *memory != nullptr);
  RETURN_IF_ERROR(channel.SendAnswer(memory.status(), answer));
  if (!answer.wanted()) return absl::OkStatus();
  const absl::Status received =
      channel.ReceiveBytes((*memory)->get(), kShardOffset, copy.bytes(), meter);
  if (absl::IsAborted(received)) return absl::OkStatus();
  RETURN_IF_ERROR(received);
  const absl::Status sealed = SnapshotSlot((*memory)->get()).Seal(copy.snapshot());
  memory->reset();
  return channel.SendAnswer(sealed);
}

absl::Status FetchShard(const v1::Task& task, const std::string& secret,
                        const v1::Snapshot& snapshot, int shard, const SnapshotStore& store,
                        const Path& path, const Meter& meter) {
  ASSIGN_OR_RETURN(const File file, File::Open(path, O_WRONLY | O_CREAT | O_TRUNC));
  if (const SnapshotStore::Memory here = store.FindShard(task.job_id(), snapshot, shard)) {
    return WriteOut(SnapshotSlot(here->get()), file);
  }
  v1::PeerRequest request;
  *request.mutable_fetch()->mutable_snapshot() = snapshot;
  request.mutable_fetch()->set_shard(shard);
  absl::Status status = absl::NotFoundError("no node has it");
  const absl::Time deadline = SteadyNow() + kFetchPatience;
  for (bool hope = true; hope && SteadyNow() < deadline; absl::SleepFor(absl::Milliseconds(10))) {
    hope = false;
    for (const v1::Peer& holder : task.holders()) {
      if (std::ranges::count(holder.ranks(), shard) == 0) continue;
      RETURN_IF_ERROR(meter(0));
      status =
          Within(holder.node(), FetchFrom(holder, task.job_id(), secret, request, file, meter));
      if (status.ok()) return status;
      hope = hope || absl::IsUnavailable(status);
    }
  }
  return status;
}

absl::Status ServeShard(PeerChannel& channel, const v1::PeerRequest::Fetch& fetch,
                        const SnapshotStore& store, const Meter& meter) {
  const SnapshotStore::Memory memory =
      store.FindShard(channel.job(), fetch.snapshot(), fetch.shard());
  if (!memory) return channel.SendAnswer(absl::NotFoundError("it no longer has it"));
  const SnapshotSlot slot(memory->get());
  v1::PeerAnswer answer;
  answer.set_bytes(slot.ShardBytes());
  RETURN_IF_ERROR(channel.Send(answer));
  return channel.SendBytes(
      slot.fd(), kShardOffset, answer.bytes(), [&] { return slot.Holds(fetch.snapshot()); }, meter);
}

}  // namespace ballast
