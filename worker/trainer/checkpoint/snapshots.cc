#include "worker/trainer/checkpoint/snapshots.h"

#include <algorithm>
#include <ctime>

#include "absl/time/clock.h"
#include "common/base/units.h"
#include "common/ipc/rank_process.h"
#include "worker/trainer/base/activity.h"

namespace ballast {
namespace {

constexpr double kShareOfTime = 0.02;

absl::Duration ThreadTime() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return absl::DurationFromTimespec(time);
}

// The memory is allocated already, so this is a broken process, not a fault to ride out.
void MustSucceed(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(std::string(status.message()));
}

}  // namespace

Snapshots::Snapshots(const std::vector<StateTensor>& state, const Device& device)
    : contents_(state),
      header_(SafetensorsHeader(contents_.infos)),
      device_(device),
      slots_{SnapshotSlot(kFirstSlotFd), SnapshotSlot(kFirstSlotFd + 1)} {}

absl::Status Snapshots::Open() {
  int64_t bytes = std::ssize(header_);
  for (const TensorInfo& info : contents_.infos) bytes += info.bytes();
  for (const int index : {0, 1}) {
    SnapshotSlot& slot = slots_[index];
    RETURN_IF_ERROR(slot.Allocate(bytes));
    RETURN_IF_ERROR(slot.Map());
    copies_[index] = device_.MakeHostCopy(contents_.tensors, slot.shard().subspan(header_.size()));
  }
  return absl::OkStatus();
}

absl::Status Snapshots::Restore(const v1::Snapshot& snapshot) {
  for (const int index : {0, 1}) {
    const std::span<char> shard = slots_[index].shard();
    if (!slots_[index].Holds(snapshot) ||
        !std::string_view(shard.data(), shard.size()).starts_with(header_)) {
      continue;
    }
    char* next = shard.data() + header_.size();
    for (const at::Tensor& tensor : contents_.tensors) {
      tensor.copy_(at::from_blob(next, tensor.sizes(), at::dtype(tensor.scalar_type())));
      next += tensor.nbytes();
      NoteMove();
    }
    newest_ = index;
    newest_step_ = snapshot.state().step();
    return absl::OkStatus();
  }
  // With them empty, the next attempt goes back to a checkpoint.
  for (const SnapshotSlot& slot : slots_) RETURN_IF_ERROR(slot.Unseal());
  return absl::NotFoundError("the snapshot to start from is not in its slots");
}

bool Snapshots::Affordable() const {
  return (SteadyNow() - taken_) * kShareOfTime >= cost_ && !slots_[newest_].AwaitsCopy();
}

void Snapshots::Take(const v1::Snapshot& record) {
  if (std::exchange(newest_step_, record.state().step()) == record.state().step()) return;
  taken_ = SteadyNow();
  newest_ = 1 - pinned_.value_or(newest_);
  const SnapshotSlot& slot = slots_[newest_];
  MustSucceed(slot.Unseal());
  copying_ = true;
  readying_ = !std::exchange(ready_[newest_], true);
  copies_[newest_]->Begin();
  copy_ = std::async(std::launch::async, [this, &slot, record, &copy = *copies_[newest_]] {
    const absl::Duration before = ThreadTime();
    std::ranges::copy(header_, slot.shard().begin());
    copy.Run();
    MustSucceed(slot.Seal(record));
    // A GPU's copy engine takes nothing from training; a CPU has no core to spare.
    return device_.get().is_cpu() ? ThreadTime() - before : absl::ZeroDuration();
  });
}

absl::Duration Snapshots::Await() {
  if (!std::exchange(copying_, false)) return absl::ZeroDuration();
  const absl::Time began = SteadyNow();
  // Mapping a large slot can outlast a step's deadline, and no later copy will pay for it again.
  if (readying_) EnterPhase(v1::Attempt::SAVING);
  const absl::Duration stolen = copy_.get();
  copies_[newest_]->End();
  if (readying_) EnterPhase(v1::Attempt::UPDATING);
  const absl::Duration waited = SteadyNow() - began;
  if (!readying_) cost_ = std::max(stolen, waited);
  return waited;
}

std::function<CheckpointWriter::Shard()> Snapshots::Pin(Path shard) {
  pinned_ = newest_;
  return [copy = copy_, slot = slots_[newest_], shard = std::move(shard)] {
    if (copy.valid()) copy.get();
    return WriteShardFile(slot.shard(), shard);
  };
}

}  // namespace ballast
