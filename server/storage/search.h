// Looks in a job's folder for what the database does not know: saves whose reports were lost with
// a node, and all the work since an older copy of the database was made.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ballast/v1/manifest.pb.h"
#include "common/base/files.h"
#include "server/store/store.h"

namespace ballast {

// A job with no task, in one view of the database.
struct JobView {
  v1::JobRecord record;
  std::vector<StoredCheckpoint> checkpoints;
};

struct Findings {
  // Of the record that was searched for. They hold only while it is the same.
  std::pair<int, int> version;
  // Not OK if what the job needs could not be read. The rest is then empty.
  absl::Status readable = {};
  std::string storage_id = {};
  // Where the job's folder is now.
  Path folder = {};
  // The ranks of each attempt after the last that is on record.
  std::vector<int> unknown_attempts = {};
  int last_task = 0;
  // Listed checkpoints that later work has deleted.
  std::vector<std::string> gone = {};
  // Step rows and events that lead to the checkpoints below, in order.
  std::vector<v1::RankReport> missed = {};
  // Later than any that is listed, oldest first.
  std::vector<v1::SavedCheckpoint> checkpoints = {};
  // Of the newest of those.
  v1::Manifest manifest = {};
};

// It changes with every task and every event.
inline std::pair<int, int> VersionOf(const v1::JobRecord& record) {
  return {record.tasks_issued(), record.events()};
}

// The job's folder in `storage` if it has moved there, and else the one on record.
Path FindJobFolder(const v1::JobRecord& record, const Path& storage);

// Also fences the attempts that may live on. `is_current` says whether the view still holds, since
// an attempt that it does not know may have been started in good order.
Findings Search(const JobView& view, const Path& storage, const std::function<bool()>& is_current);

}  // namespace ballast
