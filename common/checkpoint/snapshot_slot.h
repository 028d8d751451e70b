// Shared memory that holds one rank's part of a snapshot:
//
//   0       the length of the record, as an int64; 0 while the slot is unsealed
//   8       the record, a Snapshot as JSON
//   65528   the agent's word, an int64: 0 unless it copies snapshots to another node, and then 1
//           more than the step that it is done with, or -1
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

// Writes and syncs a new file, from page-aligned memory. The record's path is the file's own name.
absl::StatusOr<v1::FileRecord> WriteShardFile(std::span<const char> shard, const Path& path);

// Does not own the descriptor. Copies share the mapping.
class SnapshotSlot {
 public:
  static constexpr int64_t kRecordBytes = 64 << 10;

  explicit SnapshotSlot(int fd) : fd_(fd) {}
  int fd() const { return fd_; }

  // Nothing while it is unsealed.
  std::optional<v1::Snapshot> Read() const;
  bool Holds(const v1::Snapshot& snapshot) const;
  absl::Status Unseal() const;
  absl::Status Seal(const v1::Snapshot& record) const;

  // While this holds of any rank's newest slot, the older is the one that outlasts a node, so no
  // rank should take another snapshot.
  bool AwaitsCopy() const;
  // For the agent.
  void ExpectCopies(bool expected) const;
  void NoteCopied(int step) const;
  // As the slot is now.
  int64_t ShardBytes() const;

  // Takes the memory now, so that no later write can fail for lack of it.
  absl::Status Allocate(int64_t shard_bytes) const;
  absl::Status Map();
  // Needs Map.
  std::span<char> shard() const { return {memory_.get() + kRecordBytes, shard_bytes_}; }

 private:
  int fd_;
  std::shared_ptr<char> memory_;
  size_t shard_bytes_ = 0;
};

}  // namespace ballast
