// Shared memory that holds one rank's part of a snapshot:
//
//   0       the length of the record, as an int64; 0 while the slot is unsealed
//   8       the record, a Snapshot as JSON
//   64 KiB  the rank's shard, byte for byte as a checkpoint has it
//
// It is unsealed, written, then sealed, so a death at any moment leaves it whole or empty.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "ballast/v1/spec.pb.h"
#include "ballast/v1/state.pb.h"
#include "common/base/files.h"

namespace ballast {

inline bool IsSameSnapshot(const v1::Snapshot& a, const v1::Snapshot& b) {
  return a.attempt() == b.attempt() && a.state().step() == b.state().step();
}

// Of host memory, for each rank's two slots.
int64_t SnapshotBytesPerRank(int64_t checkpoint_bytes, int ranks);

// What it means for a job to have none, for people.
std::string CostOfNoSnapshots(const v1::CheckpointSpec& spec);

// The warning for an attempt that wants slots and cannot have them.
std::string NoSnapshots(std::string_view why, const v1::CheckpointSpec& spec);

// Does not own the descriptor. Copies share the mapping.
class SnapshotSlot {
 public:
  static constexpr int64_t kRecordBytes = 64 << 10;

  explicit SnapshotSlot(int fd) : fd_(fd) {}

  // Nothing while it is unsealed.
  std::optional<v1::Snapshot> Read() const;
  bool Holds(const v1::Snapshot& snapshot) const;
  absl::Status Unseal() const;
  absl::Status Seal(const v1::Snapshot& record) const;

  // Takes the memory now, so that no later write can fail for lack of it.
  absl::Status Allocate(int64_t shard_bytes) const;
  absl::Status Map();
  // These two need Map.
  std::span<char> shard() const { return {memory_.get() + kRecordBytes, shard_bytes_}; }
  // Writes and syncs a new file. The record's path is the file's own name.
  absl::StatusOr<v1::FileRecord> WriteShard(const Path& path) const;

 private:
  int fd_;
  std::shared_ptr<char> memory_;
  size_t shard_bytes_ = 0;
};

}  // namespace ballast
