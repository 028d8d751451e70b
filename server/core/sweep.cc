#include "server/core/sweep.h"

#include <algorithm>
#include <limits>
#include <set>

#include "common/job_folder.h"
#include "common/log.h"

namespace ballast {

void SweepCheckpoints(const v1::JobRecord& record, const std::vector<StoredCheckpoint>& listed) {
  for (const v1::Attempt& attempt : record.job().attempts()) {
    // A live attempt commits in order, so only what lies below its newest is settled.
    int settled_below = attempt.has_end_time() ? std::numeric_limits<int>::max() : 0;
    std::set<int> kept;
    for (const StoredCheckpoint& stored : listed) {
      if (stored.checkpoint.attempt() != attempt.number()) continue;
      kept.insert(stored.checkpoint.step());
      settled_below = std::max(settled_below, stored.checkpoint.step());
    }
    const Path folder = AttemptFolder(record.job().folder(), attempt.number());
    for (const auto& [step, path] : CheckpointFoldersIn(folder)) {
      if (step >= settled_below || kept.contains(step)) continue;
      std::error_code error;
      std::filesystem::remove_all(path, error);
      if (error) Log("Cannot delete ", path.native(), ": ", error.message());
    }
  }
}

}  // namespace ballast
