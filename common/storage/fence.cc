#include "common/storage/fence.h"

#include <fcntl.h>
#include <unistd.h>

#include <thread>

namespace ballast {
namespace {

// NFS remembers that a name was missing, but reads a file's size anew at each open. So the file
// is there from the start, and a fence is its not being empty.
absl::StatusOr<File> OpenFence(const Path& attempt_folder, int flags) {
  return File::Open(attempt_folder / ".fence", flags);
}

}  // namespace

absl::Status Fence(const Path& attempt_folder) {
  if (IsFenced(attempt_folder)) return absl::OkStatus();
  ASSIGN_OR_RETURN(File file, OpenFence(attempt_folder, O_WRONLY | O_CREAT));
  // Unlike a write, this needs no room on the disk.
  return ftruncate(file.fd(), 1) == 0 ? file.Sync() : Errno(file.path().native());
}

bool IsFenced(const Path& attempt_folder) {
  const absl::StatusOr<File> file = OpenFence(attempt_folder, O_RDONLY);
  return file.ok() && file->size() > 0;
}

void WatchFence(const Path& attempt_folder, std::function<void()> fenced) {
  OpenFence(attempt_folder, O_RDONLY | O_CREAT).IgnoreError();
  std::thread([attempt_folder, fenced = std::move(fenced)] {
    while (!IsFenced(attempt_folder)) std::this_thread::sleep_for(std::chrono::seconds(1));
    fenced();
  }).detach();
}

}  // namespace ballast
