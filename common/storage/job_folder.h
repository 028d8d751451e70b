// Where things lie in a job's folder.
#pragma once

#include <map>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "ballast/v1/plan.pb.h"
#include "common/base/files.h"
#include "common/storage/object_store.h"

namespace ballast {

inline constexpr std::string_view kAttemptPrefix = "attempt-";
inline constexpr std::string_view kTaskPrefix = "task-";
inline constexpr std::string_view kCheckpointPrefix = "step-";

inline constexpr char kDefaultCacheSize[] = "50GiB";

// Prepared data, shared by the jobs of one storage folder.
inline Path CacheFolder(const Path& storage) { return storage / "cache"; }

// Holds a random id, by which an agent knows that it sees the server's storage folder.
inline Path StorageMarker(const Path& storage) { return storage / ".ballast-storage"; }

absl::StatusOr<std::string> ReadStorageId(ObjectStore& store, const Path& storage);

// Files that are still being uploaded.
inline Path DraftFolder(const Path& storage) { return storage / "drafts"; }
// Uploaded inputs, by content (common/remote/file_tree.h).
inline Path ChunkFolder(const Path& storage) { return storage / "chunks"; }
// An empty object JOB/TREE for each upload that a job needs. They are here and not in the database,
// which may be an older copy.
inline Path ReferenceFolder(const Path& storage) { return storage / "references"; }

// For the folders in it: their owner's alone, unless its set-group-ID bit shares them with a group.
mode_t ModeOfFoldersIn(const Path& storage);

// The job's own links to prepared data, which the cache may drop.
inline Path InputsFolder(const Path& job_folder) { return job_folder / "inputs"; }

// Points the plan at `storage`, for each of its paths that has moved there with the storage folder.
void FollowStorage(const Path& storage, v1::Plan& plan);
// By content, wherever they lie.
bool HaveSameValidation(const v1::Plan& a, const v1::Plan& b);

inline Path ExportFolder(const Path& job_folder, const std::string& id) {
  return job_folder / "exports" / id;
}

inline Path PreparationLog(const Path& job_folder) { return job_folder / "prepare.log"; }
inline Path RescueLog(const Path& job_folder) { return job_folder / "rescue.log"; }

inline Path AttemptFolder(const Path& job_folder, int attempt) {
  return job_folder / absl::StrCat(kAttemptPrefix, attempt);
}

// Where a preparation or a rescue writes.
inline Path TaskFolder(const Path& job_folder, int task) {
  return job_folder / absl::StrCat(kTaskPrefix, task);
}

// The attempt's step rows and events, for a server that has missed them (common/storage/journal.h).
inline Path JournalFile(const Path& attempt_folder) { return attempt_folder / "journal"; }

// The rank that reads a shard, where each node has only some.
inline int ReaderOfShard(int shard, int shards, int ranks) {
  return static_cast<int>(int64_t{shard} * ranks / shards);
}

inline Path ShardFile(const Path& checkpoint_folder, int rank) {
  return checkpoint_folder / absl::StrCat("rank-", rank, ".safetensors");
}

inline Path RankLog(const Path& attempt_folder, int rank) {
  return attempt_folder / absl::StrCat("rank-", rank, ".log");
}

inline Path CheckpointFolder(const Path& attempt_folder, int step) {
  return attempt_folder / absl::StrCat(kCheckpointPrefix, step);
}

using NumberedFolders = std::map<int, Path>;

// Those named PREFIX and a number. Empty if there is no such parent, an error if it is unreadable.
absl::StatusOr<NumberedFolders> ListNumberedFolders(ObjectStore& store, const Path& parent,
                                                    std::string_view prefix);

// For callers to whom a folder that they miss does no harm.
inline NumberedFolders NumberedFoldersIn(ObjectStore& store, const Path& parent,
                                         std::string_view prefix) {
  return ListNumberedFolders(store, parent, prefix).value_or(NumberedFolders());
}

// By step, whether or not they are complete.
inline NumberedFolders CheckpointFoldersIn(ObjectStore& store, const Path& attempt_folder) {
  return NumberedFoldersIn(store, attempt_folder, kCheckpointPrefix);
}

}  // namespace ballast
