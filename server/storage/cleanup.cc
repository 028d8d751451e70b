#include "server/storage/cleanup.h"

#include <algorithm>

#include "common/base/log.h"
#include "common/base/units.h"
#include "common/checkpoint/manifest.h"
#include "common/remote/s3_store.h"
#include "common/storage/job_folder.h"

namespace ballast {
namespace {

bool Remove(const Path& folder) {
  const absl::Status removed = RemoveCheckpoint(StoreOf(folder), folder);
  if (!removed.ok()) Log("Cannot delete ", removed.message());
  return removed.ok();
}

void RemoveUnfinished(const Path& task_folder, const std::vector<StoredCheckpoint>& listed) {
  ObjectStore& store = StoreOf(task_folder);
  for (const auto& [step, folder] : CheckpointFoldersIn(store, task_folder)) {
    const bool is_listed = std::ranges::any_of(
        listed, [&](const StoredCheckpoint& each) { return each.checkpoint.path() == folder; });
    if (!is_listed && absl::IsDataLoss(store.Missing(folder / kManifestName))) Remove(folder);
  }
}

}  // namespace

std::vector<std::string> CleanUpCheckpoints(const v1::JobRecord& record,
                                            const std::vector<StoredCheckpoint>& listed) {
  if (record.rolling_back() || !record.closed_reason().empty()) return {};
  std::vector<std::string> gone;
  for (const Path path : record.discarded()) {
    // Where its task's folder is away, it only seems to be gone.
    if (StoreOf(path).Names(path.parent_path()).ok() && Remove(path)) gone.push_back(path);
  }
  const v1::Job& job = record.job();
  ObjectStore& store = StoreOf(job.folder());
  // A node that died has left its uploads open. A live one that this hits begins again.
  if (!job.attempts().empty()) {
    const v1::Attempt& last = *job.attempts().rbegin();
    store
        .AbortUploads(job.folder(),
                      FromProto(last.has_end_time() ? last.end_time() : last.start_time()))
        .IgnoreError();
  }
  for (const auto& [number, folder] : NumberedFoldersIn(store, job.folder(), kAttemptPrefix)) {
    if (number >= 1 && number <= job.attempts_size() && job.attempts(number - 1).has_end_time()) {
      RemoveUnfinished(folder, listed);
    }
  }
  for (const auto& [number, folder] : NumberedFoldersIn(store, job.folder(), kTaskPrefix)) {
    if (number <= record.tasks_issued() && number != record.running().task()) {
      RemoveUnfinished(folder, listed);
    }
  }
  return gone;
}

}  // namespace ballast
