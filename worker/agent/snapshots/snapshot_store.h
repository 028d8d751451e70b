#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "ballast/v1/agent.pb.h"
#include "ballast/v1/peer.pb.h"
#include "common/base/files.h"

namespace ballast {

// The snapshot slots of this node's jobs, and its copies of other nodes'. The agent owns them, so
// they outlive any rank. Thread-safe; a bare descriptor lasts until the next Prepare or KeepOnly.
class SnapshotStore {
 public:
  // How much all slots may take together, once a job of that kind has its own.
  struct Budget {
    int64_t on_cpus = 0;
    int64_t on_gpus = 0;
  };

  explicit SnapshotStore(Budget budget) : budget_(budget) {}

  // In the layout of a slot.
  using Memory = std::shared_ptr<const Fd>;

  bool empty() const;

  // Call before each attempt. Abandons every snapshot of the job but the one that the
  // attempt starts from, and gives it two slots for each of its `ranks` here if it wants them. An
  // error says, for people, why it cannot have them.
  // With `scattered`, what there is of that snapshot is set aside, until DropSetAside.
  absl::Status Prepare(const v1::Assignment& attempt, int ranks, int first_rank = 0,
                       bool scattered = false);
  void DropSetAside(const std::string& job);
  // For a rank that only knows its size once it runs: `bytes` in each of its slots, in place of
  // what it had. An error is as Prepare's.
  absl::Status Resize(const v1::Assignment& attempt, int rank, int64_t bytes);
  // None, or two.
  std::vector<int> SlotsOf(const std::string& job, int rank) const;

  // The snapshots that every rank here has sealed. No rank of the job may be alive.
  std::vector<v1::Snapshot> Shared(const std::string& job) const;
  // By rank, the slots that hold `snapshot`; empty unless every rank has it.
  std::vector<int> Find(const std::string& job, const v1::Snapshot& snapshot) const;

  // Wherever it lies; null if it is not here.
  Memory FindShard(const std::string& job, const v1::Snapshot& snapshot, int shard) const;
  // Fills in `held` and `relayed`.
  void Describe(const std::string& job, v1::Report::Ended& ended) const;

  // An unsealed place for the copy, which the caller fills and seals; null if it is here already.
  absl::StatusOr<Memory> BeginCopy(const std::string& job, const v1::PeerRequest::Copy& copy);
  // Whether a copy is on its way in.
  bool IsReceiving(const std::string& job) const;

  void KeepOnly(const std::set<std::string>& jobs);

 private:
  // One rank's.
  struct Slots {
    int64_t bytes = 0;
    std::array<Memory, 2> pair = {};
  };
  struct Copy {
    int64_t bytes = 0;
    Memory memory;
  };
  struct Job {
    int first_rank = 0;
    std::vector<Slots> own = {};
    // By shard and slot. They mirror the other node's slots, so that what it pins stays here too.
    std::map<std::pair<int, int>, Copy> copies = {};
    // By shard.
    std::map<int, Memory> set_aside = {};
    std::vector<v1::RankReport> relayed = {};

    // Each with its shard.
    std::vector<std::pair<int, Memory>> All() const;
  };

  int64_t FreeBytes(bool on_gpus, bool after_copies) const;
  // Copies give way.
  absl::Status MakeRoom(const v1::Assignment& attempt, int64_t bytes);

  Budget budget_;
  mutable std::recursive_mutex mutex_;
  std::map<std::string, Job> jobs_;
};

}  // namespace ballast
