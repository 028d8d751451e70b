#include "common/base/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <span>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/proto_json.h"
#include "common/base/units.h"

namespace ballast {

absl::Status Errno(std::string_view subject) {
  const int error = errno;
  const absl::Status status = absl::ErrnoToStatus(error, subject);
  const bool away = error == EIO || error == ESTALE || error == ETIMEDOUT;
  return away ? absl::UnavailableError(status.message()) : status;
}

Fd::~Fd() {
  if (valid()) close(fd_);
}

absl::StatusOr<File> File::Open(const Path& path, int flags, mode_t mode) {
  Fd fd(open(path.c_str(), flags | O_CLOEXEC, mode));
  struct stat info{};
  if (!fd.valid() || fstat(fd.get(), &info) != 0) return Errno(path.native());
  if (S_ISDIR(info.st_mode)) return Invalid(path.native(), " is a folder, not a file.");
  return File(path, std::move(fd), info.st_size);
}

absl::Status File::ReadAt(int64_t offset, int64_t bytes, void* out) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t got = TEMP_FAILURE_RETRY(
        pread(fd(), static_cast<char*>(out) + done, bytes - done, offset + done));
    if (got < 0) return Errno(path_.native());
    if (got == 0) return absl::DataLossError(absl::StrCat(path_.native(), " is cut short."));
    done += got;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> File::ReadUpTo(int64_t offset, int64_t limit) const {
  std::string data(std::clamp<int64_t>(size_ - offset, 0, limit), '\0');
  RETURN_IF_ERROR(ReadAt(offset, std::ssize(data), data.data()));
  return data;
}

absl::Status File::Write(std::string_view data) {
  while (!data.empty()) {
    const ssize_t put = TEMP_FAILURE_RETRY(write(fd(), data.data(), data.size()));
    if (put < 0) return Errno(path_.native());
    data.remove_prefix(put);
  }
  return absl::OkStatus();
}

absl::Status File::Sync() { return fsync(fd()) == 0 ? absl::OkStatus() : Errno(path_.native()); }

absl::StatusOr<std::string> ReadFile(const Path& path, int64_t limit) {
  ASSIGN_OR_RETURN(const File file, File::Open(path, O_RDONLY));
  // Read to the end and not to the size, which pipes and /proc do not have.
  std::string content;
  std::string buffer(1 << 16, '\0');
  while (std::max<int64_t>(file.size(), std::ssize(content)) <= limit) {
    const ssize_t got = TEMP_FAILURE_RETRY(read(file.fd(), buffer.data(), buffer.size()));
    if (got < 0) return Errno(path.native());
    if (got == 0) return content;
    content.append(buffer, 0, got);
  }
  return Invalid(path.native(), " is larger than the limit of ", FormatBytes(limit), ".");
}

absl::Status PublishFile(const Path& path, std::string_view content, mode_t mode) {
  const Path draft = absl::StrCat(path.native(), ".draft");
  unlink(draft.c_str());  // A leftover would keep its own mode.
  ASSIGN_OR_RETURN(File file, File::Open(draft, O_WRONLY | O_CREAT | O_EXCL, mode));
  RETURN_IF_ERROR(file.Write(content));
  RETURN_IF_ERROR(file.Sync());
  if (rename(draft.c_str(), path.c_str()) != 0) return Errno(path.native());
  return SyncFolder(path.parent_path());
}

absl::Status LinkOrCopy(const Path& from, const Path& to) {
  RETURN_IF_ERROR(MakeFolders(to.parent_path()));
  // A link fails across filesystems.
  if (linkat(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    std::error_code error;
    std::filesystem::copy_file(from, to, error);
    if (error) return absl::ErrnoToStatus(error.value(), to.native());
  }
  ASSIGN_OR_RETURN(File copy, File::Open(to, O_RDONLY));
  RETURN_IF_ERROR(copy.Sync());
  return SyncFolder(to.parent_path());
}

absl::Status MakeFolders(const Path& path) {
  std::error_code ignored;
  if (path.empty() || std::filesystem::is_directory(path, ignored)) return absl::OkStatus();
  RETURN_IF_ERROR(MakeFolders(path.parent_path()));
  return MakeFolder(path);
}

absl::Status MakeFolder(const Path& path, mode_t mode) {
  if (mkdir(path.c_str(), mode) == 0) return SyncFolder(path.parent_path());
  if (errno == ENOENT) return absl::UnavailableError(Errno(path.parent_path().native()).message());
  const absl::Status refusal = Errno(path.native());
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored) ? absl::OkStatus() : refusal;
}

void Restrict(const Path& path, mode_t mode) {
  struct stat info{};
  // The sticky bit marks a folder that is everybody's, such as /tmp.
  if (stat(path.c_str(), &info) == 0 && info.st_uid == geteuid() && (info.st_mode & S_ISVTX) == 0) {
    chmod(path.c_str(), info.st_mode & (mode | S_ISGID));
  }
}

absl::Status Missing(const Path& file) {
  // Through one descriptor, since the folder may come and go between two looks.
  const Fd folder(open(file.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder.valid()) return absl::UnavailableError(Errno(file.parent_path().native()).message());
  const bool gone =
      faccessat(folder.get(), file.filename().c_str(), F_OK, 0) != 0 && errno == ENOENT;
  return gone ? absl::DataLossError(file.native() + " is missing.")
              : absl::UnavailableError(file.native() + " could not be opened.");
}

absl::Status SyncFolder(const Path& path) {
  const Fd fd(open(path.empty() ? "." : path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  return fd.valid() && fsync(fd.get()) == 0 ? absl::OkStatus() : Errno(path.native());
}

bool Exists(const Path& path) { return access(path.c_str(), F_OK) == 0; }

absl::StatusOr<File> LockFile(const Path& path) {
  ASSIGN_OR_RETURN(File file, File::Open(path, O_RDWR | O_CREAT, 0600));
  struct flock whole{};
  whole.l_type = F_WRLCK;
  if (fcntl(file.fd(), F_OFD_SETLK, &whole) == 0) return file;
  if (errno != EAGAIN && errno != EACCES) return Errno(path.native());
  return absl::AlreadyExistsError(absl::StrCat(path.native(), " is held by another process."));
}

bool IsLocked(const Path& path) {
  const absl::StatusOr<File> file = File::Open(path, O_RDONLY);
  struct flock whole{};
  whole.l_type = F_WRLCK;
  return file.ok() && fcntl(file->fd(), F_OFD_GETLK, &whole) == 0 && whole.l_type != F_UNLCK;
}

std::string LastLines(const Path& path) {
  constexpr int64_t kBytes = 1200;
  constexpr size_t kLines = 5;
  const absl::StatusOr<File> file = File::Open(path, O_RDONLY);
  if (!file.ok()) return "";
  const std::string tail =
      file->ReadUpTo(std::max<int64_t>(0, file->size() - kBytes), kBytes).value_or("");
  const std::vector<std::string> lines = absl::StrSplit(tail, '\n', absl::SkipWhitespace());
  return AsUtf8(absl::StrJoin(std::span(lines).last(std::min(kLines, lines.size())), "\n"));
}

}  // namespace ballast
