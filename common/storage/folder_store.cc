#include "common/storage/folder_store.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "common/storage/job_folder.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kPieceBytes = 1 << 20;

absl::StatusOr<Path> StorageAbove(const Path& address) {
  for (Path folder = address.parent_path();; folder = folder.parent_path()) {
    if (Exists(StorageMarker(folder))) return folder;
    if (!folder.has_relative_path()) break;
  }
  return absl::UnavailableError(
      absl::StrCat("the storage folder of ", address.native(), " is away"));
}

absl::Status MakeFoldersBelow(const Path& storage, const Path& folder) {
  if (folder == storage || Exists(folder)) return absl::OkStatus();
  RETURN_IF_ERROR(MakeFoldersBelow(storage, folder.parent_path()));
  return MakeFolder(folder, folder.parent_path() == storage ? ModeOfFoldersIn(storage) : 0777);
}

absl::Status StatusOf(const std::error_code& error, const Path& path) {
  if (!error) return absl::OkStatus();
  errno = error.value() == ENOTDIR ? ENOENT : error.value();
  return Errno(path.native());
}

}  // namespace

absl::Status FolderStore::Confine(const Path& path, const Path& address) const {
  if (confines_.empty()) return absl::OkStatus();
  std::error_code ignored;
  if (IsWithin(fs::weakly_canonical(path, ignored).native(),
               fs::weakly_canonical(confines_, ignored).native())) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(address.native() + " leads out of the storage.");
}

absl::Status FolderStore::Put(const Path& address, int64_t bytes, const Source& source) {
  RETURN_IF_ERROR(Confine(address.parent_path(), address));
  ASSIGN_OR_RETURN(const Path storage, StorageAbove(address));
  RETURN_IF_ERROR(MakeFoldersBelow(storage, DraftFolder(storage)));
  std::random_device random;
  const Path draft = DraftFolder(storage) / absl::StrCat(random(), "-", random());
  ASSIGN_OR_RETURN(File file, File::Open(draft, O_WRONLY | O_CREAT | O_EXCL));
  absl::Cleanup remove = [&] { unlink(draft.c_str()); };
  std::string buffer(std::min(bytes, kPieceBytes), '\0');
  for (int64_t left = bytes; left > 0; left -= std::ssize(buffer)) {
    buffer.resize(std::min(left, kPieceBytes));
    RETURN_IF_ERROR(source(buffer));
    RETURN_IF_ERROR(file.Write(buffer));
  }
  RETURN_IF_ERROR(file.Sync());
  RETURN_IF_ERROR(MakeFoldersBelow(storage, address.parent_path()));
  RETURN_IF_ERROR(Confine(address.parent_path(), address));
  if (rename(draft.c_str(), address.c_str()) != 0) return Errno(address.native());
  std::move(remove).Cancel();
  return SyncFolder(address.parent_path());
}

absl::Status FolderStore::Get(const Path& address, int64_t offset, int64_t bytes,
                              const Sink& sink) {
  // Opening a pipe would wait for ever.
  ASSIGN_OR_RETURN(const File file, File::Open(address, O_RDONLY | O_NONBLOCK));
  RETURN_IF_ERROR(Confine(absl::StrCat("/proc/self/fd/", file.fd()), address));
  std::string buffer;
  for (int64_t done = 0; done < bytes; done += std::ssize(buffer)) {
    buffer.resize(std::min(bytes - done, kPieceBytes));
    RETURN_IF_ERROR(file.ReadAt(offset + done, std::ssize(buffer), buffer.data()));
    RETURN_IF_ERROR(sink(buffer));
  }
  return absl::OkStatus();
}

absl::StatusOr<ObjectStore::Object> FolderStore::Stat(const Path& address) {
  RETURN_IF_ERROR(Confine(address, address));
  // NFS reads a file's size anew only when it is opened.
  const Fd file(open(address.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  struct stat info{};
  if (!file.valid() || fstat(file.get(), &info) != 0) {
    return StatusOf({errno, std::generic_category()}, address);
  }
  if (!S_ISREG(info.st_mode)) return absl::NotFoundError(address.native() + " is not a file.");
  return Object{.path = address.filename(),
                .bytes = info.st_size,
                .modified = absl::TimeFromTimespec(info.st_mtim)};
}

absl::StatusOr<std::vector<std::string>> FolderStore::Names(const Path& folder) {
  RETURN_IF_ERROR(Confine(folder, folder));
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator item(folder, error), end; item != end; item.increment(error)) {
    names.push_back(item->path().filename());
  }
  RETURN_IF_ERROR(StatusOf(error, folder));
  return names;
}

absl::StatusOr<std::vector<ObjectStore::Object>> FolderStore::Walk(const Path& folder) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, Names(folder));
  std::vector<Object> objects;
  for (const std::string& name : names) {
    // What has gone meanwhile is not in it.
    struct stat info{};
    if (lstat((folder / name).c_str(), &info) != 0 && errno != ENOENT)
      return Errno(folder.native());
    if (S_ISREG(info.st_mode)) {
      objects.emplace_back(name, info.st_size, absl::TimeFromTimespec(info.st_mtim));
    }
    if (!S_ISDIR(info.st_mode)) continue;
    const absl::StatusOr<std::vector<Object>> below = Walk(folder / name);
    if (absl::IsNotFound(below.status())) continue;
    RETURN_IF_ERROR(below.status());
    for (const Object& each : *below) {
      objects.emplace_back(absl::StrCat(name, "/", each.path), each.bytes, each.modified);
    }
  }
  return objects;
}

absl::Status FolderStore::Delete(const Path& address) {
  RETURN_IF_ERROR(Confine(address.parent_path(), address));
  std::error_code error;
  // Someone else may be deleting there too.
  do {
    fs::remove_all(address, error);
  } while (error == std::errc::no_such_file_or_directory);
  return StatusOf(error, address);
}

// A draft does not say where it was to go, so only a call for a whole storage finds any.
absl::Status FolderStore::AbortUploads(const Path& folder, absl::Time before) {
  for (const Object& draft : Walk(DraftFolder(folder)).value_or(std::vector<Object>())) {
    if (draft.modified < before) RETURN_IF_ERROR(Delete(DraftFolder(folder) / draft.path));
  }
  return absl::OkStatus();
}

}  // namespace ballast
