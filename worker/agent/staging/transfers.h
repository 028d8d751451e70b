// Moves one task's files in before it starts, and out while it runs and afterwards. Its processes
// touch only this node's disk, so no store can hold them up.
#pragma once

#include <memory>

#include "worker/agent/link/background.h"
#include "worker/agent/staging/stage_in.h"

namespace ballast {

// For the agent's main thread, which it never keeps waiting. It wakes that through `background`.
class Transfers {
 public:
  // How hard to try, once the task's processes have ended. It only ever falls.
  enum class Effort : uint8_t { kUntilDone, kUntilFailure, kNone };

  // Begins to stage in.
  Transfers(const v1::Task& task, std::string secret, NodeStorage& storage,
            const SnapshotStore& snapshots, Background& background);
  Transfers(const Transfers&) = delete;
  ~Transfers();

  // The task to run, or an error as StageIn's. Nothing until that is known.
  std::optional<absl::StatusOr<v1::Task>> Staged() const;
  // With this node's paths as people know them.
  std::string Shown(const std::string& text) const;

  // Of a backlog, only the newest and the best are kept.
  void Upload(const v1::SavedCheckpoint& saved);
  // A preparation's result.
  void Upload(v1::PlanReport planned);
  // Whether a checkpoint is waiting that a restart from that step would not make again.
  bool HasIrreplaceable(int step) const;

  void Finish(Effort checkpoints, Effort files);
  bool done() const;
  // For the server: what has been stored, and what has gone wrong.
  std::vector<v1::Report> TakeReports();

 private:
  class Work;
  std::shared_ptr<Work> work_;
};

}  // namespace ballast
