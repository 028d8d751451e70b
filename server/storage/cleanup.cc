#include "server/storage/cleanup.h"

#include <algorithm>

#include "common/base/log.h"
#include "common/checkpoint/manifest.h"
#include "common/storage/job_folder.h"

namespace ballast {
namespace {

bool Remove(const Path& folder) {
  const absl::Status removed = RemoveCheckpoint(folder);
  if (!removed.ok()) Log("Cannot delete ", removed.message());
  return removed.ok();
}

void RemoveUnfinished(const Path& task_folder, const std::vector<StoredCheckpoint>& listed) {
  for (const auto& [step, folder] : CheckpointFoldersIn(task_folder)) {
    const bool is_listed = std::ranges::any_of(
        listed, [&](const StoredCheckpoint& each) { return each.checkpoint.path() == folder; });
    if (!is_listed && absl::IsDataLoss(Missing(folder / kManifestName))) Remove(folder);
  }
}

}  // namespace

std::vector<std::string> CleanUpCheckpoints(const v1::JobRecord& record,
                                            const std::vector<StoredCheckpoint>& listed) {
  if (record.rolling_back() || !record.closed_reason().empty()) return {};
  std::vector<std::string> gone;
  for (const Path path : record.discarded()) {
    // Where its task's folder is away, it only seems to be gone.
    if (Exists(path.parent_path()) && Remove(path)) gone.push_back(path);
  }
  const v1::Job& job = record.job();
  for (const auto& [number, folder] : NumberedFoldersIn(job.folder(), kAttemptPrefix)) {
    if (number >= 1 && number <= job.attempts_size() && job.attempts(number - 1).has_end_time()) {
      RemoveUnfinished(folder, listed);
    }
  }
  for (const auto& [number, folder] : NumberedFoldersIn(job.folder(), kTaskPrefix)) {
    if (number <= record.tasks_issued() && number != record.running().task()) {
      RemoveUnfinished(folder, listed);
    }
  }
  return gone;
}

}  // namespace ballast
