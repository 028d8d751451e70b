// Brings a task's files onto this node, and points the task at them.
#pragma once

#include "ballast/v1/agent.pb.h"
#include "worker/agent/snapshots/snapshot_store.h"
#include "worker/agent/staging/mirror.h"
#include "worker/agent/staging/node_storage.h"

namespace ballast {

struct StagedTask {
  // One upload's copy.
  struct Copy {
    v1::Upload upload;
    ScratchSpace::Tree root;
  };

  // As its processes get it.
  v1::Task task;
  std::vector<Copy> copies = {};
  // From the start of a path here to how people know it.
  std::vector<std::pair<std::string, std::string>> names = {};
  // A command's, in a staged task.
  std::optional<Mirror> lasting = {};

  std::string Shown(std::string text) const;
};

inline const v1::Assignment& AssignmentIn(const v1::Task& task) {
  return task.has_rescue() ? task.rescue().assignment() : task.train();
}

// Whether it needs anything that is not in place.
bool NeedsStaging(const v1::Task& task);

// INVALID_ARGUMENT is the job's fault, and RESOURCE_EXHAUSTED the node's. DATA_LOSS means that the
// checkpoint is damaged, and ABORTED that the snapshot could not be had. Any other may pass.
absl::StatusOr<StagedTask> StageIn(const v1::Task& task, const std::string& secret,
                                   const NodeStorage& storage, const SnapshotStore& snapshots,
                                   const Meter& meter);

}  // namespace ballast
