// The node's own disk:
//
//   jobs/JOB/     a job's folder as its processes see it here, while the node has a part in it;
//                 or an export's, while that is made
//   trees/HASH/   uploads, of which the least recently used give way
//   cache/        prepared data
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>

#include "common/base/files.h"

namespace ballast {

// Nothing is made until something is needed. Thread-safe.
class ScratchSpace {
 public:
  // A tree's folder, which stays while this is held.
  using Tree = std::shared_ptr<const Path>;

  // With no `limit`, it leaves a tenth of the free space.
  ScratchSpace(Path root, std::optional<int64_t> limit) : root_(std::move(root)), limit_(limit) {}

  const Path& root() const { return root_; }
  Path JobFolder(const std::string& job) const { return root_ / "jobs" / job; }
  Path Cache() const { return root_ / "cache"; }
  int64_t Limit();

  // Makes the job's folder.
  absl::Status Enter(const std::string& job);
  // Keeps room for so much more in it, in place of any that was kept. RESOURCE_EXHAUSTED if there
  // is none.
  absl::Status Reserve(const std::string& job, int64_t bytes);
  // If it is not here, `fill` is given a new folder to put its `bytes` in.
  absl::StatusOr<Tree> GetTree(const std::string& hash,
                               const std::function<absl::StatusOr<int64_t>()>& bytes,
                               const std::function<absl::Status(const Path&)>& fill);

  // Gives up the folders of all other jobs. True if there is then trash.
  bool KeepOnly(const std::set<std::string>& jobs);
  void EmptyTrash() const;

 private:
  struct TreeState {
    std::mutex filling;
    std::weak_ptr<const Path> in_use;
  };

  absl::Status Open();
  Path Trees() const { return root_ / "trees"; }
  // A new name, of which nothing outlasts EmptyTrash or a restart.
  Path Trash();
  // Keeps room for `folder` to hold `bytes` in all.
  absl::Status MakeRoom(const Path& folder, int64_t bytes);

  Path root_;
  std::optional<int64_t> limit_;
  // For those that walk the disk, which the main thread must not wait for.
  std::mutex room_mutex_;
  std::mutex mutex_;
  std::optional<File> lock_;
  std::set<std::string> jobs_;
  std::map<Path, int64_t> reserved_;
  std::map<std::string, TreeState> trees_;
  int64_t trashed_ = 0;
};

}  // namespace ballast
