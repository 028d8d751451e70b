#include "server/core/sweep.h"

#include <unistd.h>

#include <ranges>
#include <set>

#include "common/job_folder.h"
#include "common/log.h"

namespace ballast {

namespace {

void Remove(const Path& path) {
  std::error_code error;
  std::filesystem::remove_all(path, error);
  if (error) Log("Cannot delete ", path.native(), ": ", error.message());
}

// A live task commits in order, so only what lies below its newest is settled.
void Sweep(const Path& folder, bool live, const std::set<Path>& listed) {
  const std::map<int, Path> found = CheckpointFoldersIn(folder);
  bool settled = !live;
  for (const auto& [step, path] : found | std::views::reverse) {
    if (listed.contains(path)) {
      settled = true;
    } else if (settled) {
      Remove(path);
    }
  }
  if (!live) Remove(JournalFile(folder));
}

}  // namespace

void SweepCheckpoints(const v1::JobRecord& record, const std::vector<StoredCheckpoint>& listed) {
  // A task may have begun since the view was taken. Its end brings another sweep.
  if (record.rolling_back() || !record.closed_reason().empty() || FolderIsAhead(record)) return;
  const v1::Job& job = record.job();
  std::set<Path> paths;
  for (const StoredCheckpoint& stored : listed) paths.insert(stored.checkpoint.path());
  for (const auto& [number, folder] : NumberedFoldersIn(job.folder(), kAttemptPrefix)) {
    if (number < 1 || number > job.attempts_size()) continue;
    const bool to_be_searched = number == job.attempts_size() && record.unsearched();
    Sweep(folder, !job.attempts(number - 1).has_end_time() || to_be_searched, paths);
  }
  for (const auto& [number, folder] : NumberedFoldersIn(job.folder(), kTaskPrefix)) {
    if (number > record.tasks_issued() || number == record.running().task()) continue;
    Sweep(folder, /*live=*/false, paths);
    rmdir(folder.c_str());  // Only if it is empty.
  }
}

bool FolderIsAhead(const v1::JobRecord& record) {
  const auto last = [&](std::string_view prefix) {
    const std::map<int, Path> folders = NumberedFoldersIn(record.job().folder(), prefix);
    return folders.empty() ? 0 : folders.rbegin()->first;
  };
  return last(kAttemptPrefix) > record.job().attempts_size() ||
         last(kTaskPrefix) > record.tasks_issued();
}

std::string OutdatedReason(const v1::Job& job) {
  return absl::StrCat("The history comes from a backup, and ", job.folder(),
                      " may hold later work than it knows of. Go on in a new job, with "
                      "checkpoint.resume_from set to the newest checkpoint there.");
}

}  // namespace ballast
