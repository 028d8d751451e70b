// Where things lie in a job's folder.
#pragma once

#include <map>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/files.h"

namespace ballast {

inline constexpr std::string_view kCheckpointPrefix = "step-";

// Prepared data, shared by the jobs of one storage folder.
inline Path CacheFolder(const Path& storage) { return storage / "cache"; }

inline Path AttemptFolder(const Path& job_folder, int attempt) {
  return job_folder / absl::StrCat("attempt-", attempt);
}

inline Path RankLog(const Path& attempt_folder, int rank) {
  return attempt_folder / absl::StrCat("rank-", rank, ".log");
}

inline Path CheckpointFolder(const Path& attempt_folder, int step) {
  return attempt_folder / absl::StrCat(kCheckpointPrefix, step);
}

// By step, whether or not they are complete. Empty if the folder cannot be read.
inline std::map<int, Path> CheckpointFoldersIn(const Path& attempt_folder) {
  std::map<int, Path> folders;
  std::error_code error;
  for (std::filesystem::directory_iterator item(attempt_folder, error), end; item != end;
       item.increment(error)) {
    const std::string name = item->path().filename();
    int step = 0;
    if (name.starts_with(kCheckpointPrefix) &&
        absl::SimpleAtoi(name.substr(kCheckpointPrefix.size()), &step)) {
      folders[step] = item->path();
    }
  }
  return folders;
}

}  // namespace ballast
