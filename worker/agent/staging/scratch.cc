#include "worker/agent/staging/scratch.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "common/base/units.h"
#include "common/storage/folder_store.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

int64_t BytesIn(const Path& folder) {
  int64_t bytes = 0;
  for (const auto& file : LocalStore().Walk(folder).value_or(std::vector<ObjectStore::Object>())) {
    bytes += file.bytes;
  }
  return bytes;
}

std::vector<std::string> NamesIn(const Path& folder) {
  return LocalStore().Names(folder).value_or(std::vector<std::string>());
}

}  // namespace

absl::Status ScratchSpace::Open() {
  const std::scoped_lock lock(mutex_);
  if (lock_) return absl::OkStatus();
  RETURN_IF_ERROR(MakeFolders(root_.parent_path()));
  RETURN_IF_ERROR(MakeFolder(root_, 0700));
  ASSIGN_OR_RETURN(File held, LockFile(root_ / "lock"));
  // An earlier agent's.
  for (const char* name : {"jobs", "drafts", "trash"}) {
    RETURN_IF_ERROR(LocalStore().Delete(root_ / name));
    RETURN_IF_ERROR(MakeFolder(root_ / name));
  }
  RETURN_IF_ERROR(MakeFolder(Trees()));
  lock_ = std::move(held);
  return absl::OkStatus();
}

int64_t ScratchSpace::Limit() {
  if (limit_) return *limit_;
  std::error_code ignored;
  const fs::space_info space = fs::space(root_, ignored);
  return BytesIn(root_) + static_cast<int64_t>(space.available - (space.available / 10));
}

absl::Status ScratchSpace::Enter(const std::string& job) {
  if (!IsPlainPath(job)) return Invalid("\"", job, "\" is not a job's id.");
  RETURN_IF_ERROR(Within("--scratch", Open()));
  const std::scoped_lock lock(mutex_);
  jobs_.insert(job);
  return mkdir(JobFolder(job).c_str(), 0777) == 0 || errno == EEXIST
             ? absl::OkStatus()
             : Errno(JobFolder(job).native());
}

absl::Status ScratchSpace::Reserve(const std::string& job, int64_t bytes) {
  return MakeRoom(JobFolder(job), BytesIn(JobFolder(job)) + bytes);
}

absl::Status ScratchSpace::MakeRoom(const Path& folder, int64_t bytes) {
  const std::scoped_lock one_at_a_time(room_mutex_);
  std::map<Path, int64_t> reserved;
  {
    const std::scoped_lock lock(mutex_);
    reserved = reserved_;
  }
  reserved[folder] = bytes;
  const int64_t limit = Limit();
  int64_t needed = BytesIn(root_) - BytesIn(root_ / "trash");
  for (const auto& [each, promised] : reserved)
    needed += std::max<int64_t>(0, promised - BytesIn(each));
  std::vector<std::string> hashes = needed > limit ? NamesIn(Trees()) : std::vector<std::string>();
  std::error_code ignored;
  std::ranges::sort(hashes, {}, [&](const std::string& hash) {
    return fs::last_write_time(Trees() / hash, ignored);
  });
  for (const std::string& hash : hashes) {
    if (needed <= limit) break;
    const int64_t size = BytesIn(Trees() / hash);
    const std::scoped_lock lock(mutex_);
    if (trees_[hash].in_use.expired() && rename((Trees() / hash).c_str(), Trash().c_str()) == 0)
      needed -= size;
  }
  EmptyTrash();
  if (needed > limit) {
    return absl::ResourceExhaustedError(absl::StrCat(
        root_.native(), " would have to hold ", FormatBytes(needed), ", and ",
        limit_ ? "the agent's --scratch-size is " : "its disk has room for ", FormatBytes(limit)));
  }
  const std::scoped_lock lock(mutex_);
  reserved_[folder] = bytes;
  return absl::OkStatus();
}

absl::StatusOr<ScratchSpace::Tree> ScratchSpace::GetTree(
    const std::string& hash, const std::function<absl::StatusOr<int64_t>()>& bytes,
    const std::function<absl::Status(const Path&)>& fill) {
  std::unique_lock lock(mutex_);
  TreeState& state = trees_[hash];
  Tree tree = state.in_use.lock();
  if (!tree) state.in_use = tree = std::make_shared<const Path>(Trees() / hash);
  lock.unlock();
  const std::scoped_lock filling(state.filling);
  if (utimensat(AT_FDCWD, tree->c_str(), nullptr, 0) == 0) return tree;
  const Path draft = root_ / "drafts" / hash;
  const absl::Cleanup release = [&] {
    LocalStore().Delete(draft).IgnoreError();
    const std::scoped_lock again(mutex_);
    reserved_.erase(draft);
  };
  ASSIGN_OR_RETURN(const int64_t size, bytes());
  RETURN_IF_ERROR(MakeRoom(draft, size));
  RETURN_IF_ERROR(fill(draft));
  // It is trusted after a power cut.
  for (const auto& file : LocalStore().Walk(draft).value_or(std::vector<ObjectStore::Object>())) {
    ASSIGN_OR_RETURN(File opened, File::Open(draft / file.path, O_RDONLY));
    RETURN_IF_ERROR(opened.Sync());
  }
  if (rename(draft.c_str(), tree->c_str()) != 0) return Errno(tree->native());
  return tree;
}

Path ScratchSpace::Trash() { return root_ / "trash" / absl::StrCat(++trashed_); }

bool ScratchSpace::KeepOnly(const std::set<std::string>& jobs) {
  const std::scoped_lock lock(mutex_);
  return 0 < std::erase_if(jobs_, [&](const std::string& job) {
           if (jobs.contains(job)) return false;
           reserved_.erase(JobFolder(job));
           std::ignore = rename(JobFolder(job).c_str(), Trash().c_str());
           return true;
         });
}

void ScratchSpace::EmptyTrash() const {
  for (const std::string& name : NamesIn(root_ / "trash")) {
    LocalStore().Delete(root_ / "trash" / name).IgnoreError();
  }
}

}  // namespace ballast
