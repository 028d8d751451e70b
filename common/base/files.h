// File access whose errors name the file, and whose writes survive a power cut.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include "common/base/status.h"

namespace ballast {

using Path = std::filesystem::path;

// The status for errno, as "`subject`: No such file or directory". Storage that fails to answer is
// UNAVAILABLE: that says nothing about what it holds.
absl::Status Errno(std::string_view subject);

// Owns a descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// An open file that is not a folder. Reads may run in parallel.
class File {
 public:
  // `flags` and `mode` are open(2)'s.
  static absl::StatusOr<File> Open(const Path& path, int flags, mode_t mode = 0666);

  const Path& path() const { return path_; }
  int fd() const { return fd_.get(); }
  // When it was opened.
  int64_t size() const { return size_; }

  // DATA_LOSS if the file ends too soon.
  absl::Status ReadAt(int64_t offset, int64_t bytes, void* out) const;
  // Up to `limit` bytes; fewer at the end of the file.
  absl::StatusOr<std::string> ReadUpTo(int64_t offset, int64_t limit) const;
  absl::Status Write(std::string_view data);
  absl::Status Sync();

 private:
  File(Path path, Fd fd, int64_t size) : path_(std::move(path)), fd_(std::move(fd)), size_(size) {}

  Path path_;
  Fd fd_;
  int64_t size_;
};

// Refuses a file of more than `limit` bytes.
absl::StatusOr<std::string> ReadFile(const Path& path, int64_t limit);
// Readers see the old content or all of the new, also after a power cut.
absl::Status PublishFile(const Path& path, std::string_view content, mode_t mode = 0666);
// For a file that never changes. The result is durable, and its folders are made.
absl::Status LinkOrCopy(const Path& from, const Path& to);

// Makes a folder and its parents, durably.
absl::Status MakeFolders(const Path& path);
// UNAVAILABLE if its parent is missing. Making that anew would write beside storage that is away.
absl::Status MakeFolder(const Path& path, mode_t mode = 0777);
// Takes away what `mode` does not allow of its permissions, if it is ours.
void Restrict(const Path& path, mode_t mode);
// Why a file was not found: DATA_LOSS if its folder is there without it, and else UNAVAILABLE.
absl::Status Missing(const Path& file);
absl::Status SyncFolder(const Path& path);
bool Exists(const Path& path);

// An exclusive lock, held until the result is destroyed or the process dies.
// ALREADY_EXISTS if someone holds it.
absl::StatusOr<File> LockFile(const Path& path);
// Looks without taking it, so it never makes a LockFile fail.
bool IsLocked(const Path& path);

// The last few lines of a log, as UTF-8; empty if it cannot be read.
std::string LastLines(const Path& path);

}  // namespace ballast
