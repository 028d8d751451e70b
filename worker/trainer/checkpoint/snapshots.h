// Copies a rank's state into the two slots that its agent owns, beside the next step.
//
// Invariant: some snapshot is sealed on every rank at every moment after the first. The
// slot that is overwritten is never the only sealed one, and callers put a barrier
// between Await and the next Take.
//
// State that rests on the host may instead live `in_place`, in slot 0, which is then sealed between
// updates. Slot 1 gets every copy, and is what outlasts a death during an update.
#pragma once

#include <array>
#include <future>
#include <optional>

#include "absl/time/time.h"
#include "common/checkpoint/snapshot_slot.h"
#include "worker/trainer/checkpoint/writer.h"
#include "worker/trainer/device/device.h"

namespace ballast {

class Snapshots {
 public:
  Snapshots(const std::vector<StateTensor>& state, const Device& device, bool in_place);
  // The copy reads the state, and may still seal a snapshot that is worth having.
  ~Snapshots() {
    if (copy_.valid()) copy_.wait();
  }

  // Takes the slots' memory. Nothing else may be called unless this has succeeded.
  absl::Status Open();
  // If it is to be in place. Its values are then whatever the slot held.
  void MoveStateIn();
  // Loads the state from the slot that holds `snapshot`.
  absl::Status Restore(const v1::Snapshot& snapshot);

  // After an update and before the barrier. It does nothing unless the state is in place.
  void SealInPlace(const v1::Snapshot& record);
  // Whether another would keep snapshots within 2% of the time, and spare the last that has
  // been copied to another node.
  bool Affordable() const;
  // Begins to copy the state, unless the newest snapshot is of this step already.
  void Take(const v1::Snapshot& record);
  // Before an update or a load: the state may change once this has returned. Returns how long it
  // waited.
  absl::Duration Await();

  // Keeps the newest snapshot from being overwritten until Unpin, and returns a function
  // that waits for it and writes it as a shard.
  std::function<CheckpointWriter::Shard()> Pin(Path shard);
  void Unpin() { pinned_.reset(); }

 private:
  // By tensor, its place in that slot.
  std::vector<at::Tensor> PlacesIn(int slot) const;
  absl::Duration AwaitCopy();

  ShardContents contents_;
  std::string header_;
  const Device& device_;
  bool in_place_;
  std::array<SnapshotSlot, 2> slots_;
  std::array<std::unique_ptr<HostCopy>, 2> copies_;
  std::array<bool, 2> ready_ = {false, false};
  int newest_ = 1;
  std::optional<int> newest_step_;
  std::optional<int> pinned_;
  // The processor time that the copy took from training.
  std::shared_future<absl::Duration> copy_;
  bool copying_ = false;
  // Whether the copy is its slot's first, which also maps and pins it.
  bool readying_ = false;
  absl::Time taken_ = absl::InfinitePast();
  absl::Duration cost_;
};

}  // namespace ballast
