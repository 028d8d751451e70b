// Copies an attempt's sealed snapshots to the next node, on a thread for each rank.
//
// Invariant: while copies succeed, ranks take no snapshot until the last has been copied on every
// node (SnapshotSlot::AwaitsCopy). So whichever node is lost, the rest share a step. While copies
// fail, ranks do not wait for them.
#pragma once

#include <memory>

#include "worker/agent/link/background.h"
#include "worker/agent/link/server_link.h"
#include "worker/agent/snapshots/snapshot_store.h"

namespace ballast {

class SnapshotCopier {
 public:
  // Before the ranks start. `bytes_per_second` is for all of them; 0 for no limit.
  SnapshotCopier(const v1::Task& task, const std::string& secret, int64_t bytes_per_second,
                 const SnapshotStore& store, ServerLink& link, Background& background);
  SnapshotCopier(const SnapshotCopier&) = delete;
  ~SnapshotCopier();

  // Rank 0's snapshot goes with the rows that lead to it, so it waits until they are reported.
  void NoteReported(int step);
  // Whether a sealed snapshot has yet to be copied.
  bool IsBehind() const;

 private:
  struct Shared;
  class RankCopier;

  std::shared_ptr<Shared> shared_;
};

}  // namespace ballast
