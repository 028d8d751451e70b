#include "common/storage/fence.h"

#include <fcntl.h>
#include <unistd.h>

#include <thread>

#include "common/storage/folder_store.h"

namespace ballast {
namespace {

// NFS remembers that a name was missing, but reads a file's size anew at each open. So the file
// is there from the start, and a fence is its not being empty.
Path FenceFile(const Path& attempt_folder) { return attempt_folder / ".fence"; }

}  // namespace

absl::Status Fence(ObjectStore& store, const Path& attempt_folder) {
  if (IsFenced(store, attempt_folder).value_or(false)) return absl::OkStatus();
  if (IsS3(attempt_folder)) return store.Write(FenceFile(attempt_folder), "\n");
  ASSIGN_OR_RETURN(File file, File::Open(FenceFile(attempt_folder), O_WRONLY | O_CREAT));
  // Unlike a write, this needs no room on the disk.
  return ftruncate(file.fd(), 1) == 0 ? file.Sync() : Errno(file.path().native());
}

absl::StatusOr<bool> IsFenced(ObjectStore& store, const Path& attempt_folder) {
  const absl::StatusOr<ObjectStore::Object> fence = store.Stat(FenceFile(attempt_folder));
  if (absl::IsNotFound(fence.status())) return false;
  RETURN_IF_ERROR(fence.status());
  return fence->bytes > 0;
}

void WatchFence(const Path& attempt_folder, std::function<void()> fenced) {
  File::Open(FenceFile(attempt_folder), O_RDONLY | O_CREAT).IgnoreError();
  std::thread([attempt_folder, fenced = std::move(fenced)] {
    while (!IsFenced(LocalStore(), attempt_folder).value_or(false)) {
      std::this_thread::sleep_for(std::chrono::seconds(1));
    }
    fenced();
  }).detach();
}

}  // namespace ballast
