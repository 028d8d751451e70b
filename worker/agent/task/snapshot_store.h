#pragma once

#include <array>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "ballast/v1/rank.pb.h"
#include "common/base/files.h"

namespace ballast {

// The snapshot slots of this node's jobs. The agent owns them, so they outlive any rank.
class SnapshotStore {
 public:
  // How much all slots may take together, once a job of that kind has its own.
  struct Budget {
    int64_t on_cpus = 0;
    int64_t on_gpus = 0;
  };

  explicit SnapshotStore(Budget budget) : budget_(budget) {}

  bool empty() const { return jobs_.empty(); }

  // Call before each attempt. Abandons every snapshot of the job but the one that the
  // attempt starts from, and gives it two slots for each of its `ranks` here if it wants them. An
  // error says, for people, why it cannot have them.
  absl::Status Prepare(const v1::Assignment& attempt, int ranks);
  // For a rank that only knows its size once it runs: `bytes` in each of its slots, in place of
  // what it had. An error is as Prepare's.
  absl::Status Resize(const v1::Assignment& attempt, int rank, int64_t bytes);
  // None, or two.
  std::vector<int> SlotsOf(const std::string& job, int rank) const;

  // The snapshots that every rank here has sealed. No rank of the job may be alive.
  std::vector<v1::Snapshot> Shared(const std::string& job) const;
  // By rank, the slots that hold `snapshot`; empty unless every rank has it.
  std::vector<int> Find(const std::string& job, const v1::Snapshot& snapshot) const;

  void KeepOnly(const std::set<std::string>& jobs);

 private:
  // One rank's.
  struct Slots {
    int64_t bytes = 0;
    std::array<Fd, 2> pair = {};
  };

  absl::Status CheckRoom(const v1::Assignment& attempt, int64_t bytes) const;

  Budget budget_;
  std::map<std::string, std::vector<Slots>> jobs_;
};

}  // namespace ballast
