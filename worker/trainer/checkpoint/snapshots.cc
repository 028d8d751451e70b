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

void CopyUnlessThere(const at::Tensor& to, const at::Tensor& from) {
  if (to.const_data_ptr() != from.const_data_ptr()) to.copy_(from);
}

}  // namespace

Snapshots::Snapshots(const std::vector<StateTensor>& state, const Device& device, bool in_place)
    : contents_(state),
      header_(SafetensorsHeader(contents_.infos)),
      device_(device),
      in_place_(in_place),
      slots_{SnapshotSlot(kFirstSlotFd), SnapshotSlot(kFirstSlotFd + 1)} {}

absl::Status Snapshots::Open() {
  int64_t bytes = std::ssize(header_);
  for (const TensorInfo& info : contents_.infos) bytes += info.bytes();
  for (const int index : {0, 1}) {
    SnapshotSlot& slot = slots_[index];
    RETURN_IF_ERROR(slot.Allocate(bytes));
    RETURN_IF_ERROR(slot.Map());
    copies_[index] = Device::MakeHostCopy(contents_.tensors, slot.shard().subspan(header_.size()));
  }
  return absl::OkStatus();
}

void Snapshots::MoveStateIn() {
  if (!in_place_) return;
  // A view is a part of something padded, for which the slot has no room.
  for (size_t i = 0; const at::Tensor& place : PlacesIn(0)) {
    if (const at::Tensor& tensor = contents_.tensors[i++]; !tensor.is_view())
      tensor.set_data(place);
  }
}

std::vector<at::Tensor> Snapshots::PlacesIn(int slot) const {
  std::vector<at::Tensor> places;
  char* next = slots_[slot].shard().data() + header_.size();
  for (const at::Tensor& tensor : contents_.tensors) {
    // It holds the mapping, which the state may need after this object is gone.
    places.push_back(at::from_blob(
        next, tensor.sizes(), [held = slots_[slot]](void*) {}, at::dtype(tensor.scalar_type())));
    next += tensor.nbytes();
  }
  return places;
}

void Snapshots::SealInPlace(const v1::Snapshot& record) {
  if (!in_place_) return;
  MustSucceed(slots_[0].Unseal());
  std::ranges::copy(header_, slots_[0].shard().begin());
  for (size_t i = 0; const at::Tensor& place : PlacesIn(0))
    CopyUnlessThere(place, contents_.tensors[i++]);
  MustSucceed(slots_[0].Seal(record));
}

absl::Status Snapshots::Restore(const v1::Snapshot& snapshot) {
  for (const int index : {0, 1}) {
    const std::span<char> shard = slots_[index].shard();
    if (!slots_[index].Holds(snapshot) ||
        !std::string_view(shard.data(), shard.size()).starts_with(header_)) {
      continue;
    }
    if (in_place_ && index != 0) RETURN_IF_ERROR(slots_[0].Unseal());
    for (size_t i = 0; const at::Tensor& place : PlacesIn(index)) {
      CopyUnlessThere(contents_.tensors[i++], place);
      NoteMove();
    }
    // Ranks may have found it in either slot, so all must take it again before they update.
    if (in_place_) return absl::OkStatus();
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
  if (in_place_ && pinned_) return;
  if (std::exchange(newest_step_, record.state().step()) == record.state().step()) return;
  taken_ = SteadyNow();
  newest_ = in_place_ ? 1 : 1 - pinned_.value_or(newest_);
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
  const absl::Duration waited = std::exchange(copying_, false) ? AwaitCopy() : absl::ZeroDuration();
  if (in_place_) MustSucceed(slots_[0].Unseal());
  return waited;
}

absl::Duration Snapshots::AwaitCopy() {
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
