#include "common/storage/object_store.h"

#include <fcntl.h>

#include <algorithm>

#include "absl/strings/str_split.h"
#include "common/base/parallel.h"
#include "common/base/units.h"
#include "common/storage/checksum.h"

namespace ballast {
namespace {

absl::Status Compare(const Checksummer& sum, const std::string& checksum, const Path& name) {
  if (checksum.empty() || sum.Finish() == checksum) return absl::OkStatus();
  return absl::DataLossError(name.native() + " does not match its checksum.");
}

}  // namespace

bool IsPlainPath(std::string_view path) {
  const std::vector<std::string_view> parts = absl::StrSplit(path, '/');
  return path.find('\0') == std::string_view::npos &&
         std::ranges::none_of(parts, [](std::string_view part) {
           return part.empty() || part == "." || part == "..";
         });
}

bool IsWithin(std::string_view path, std::string_view folder) {
  if (folder == "/") return path.starts_with('/');
  return path.starts_with(folder) && (path.size() == folder.size() || path[folder.size()] == '/');
}

absl::Status ObjectStore::Write(const Path& address, std::string_view content) {
  return Put(address, std::ssize(content), [&](std::span<char> next) {
    content.remove_prefix(content.copy(next.data(), next.size()));
    return absl::OkStatus();
  });
}

absl::StatusOr<std::string> ObjectStore::Read(const Path& address, int64_t limit) {
  ASSIGN_OR_RETURN(const Object object, Stat(address));
  if (object.bytes > limit) {
    return Invalid(address.native(), " is larger than the limit of ", FormatBytes(limit), ".");
  }
  std::string content;
  RETURN_IF_ERROR(Get(address, 0, object.bytes, [&](std::string_view next) {
    content += next;
    return absl::OkStatus();
  }));
  return content;
}

absl::Status ObjectStore::Missing(const Path& address) {
  const absl::StatusOr<std::vector<std::string>> names = Names(address.parent_path());
  if (!names.ok()) return absl::UnavailableError(names.status().message());
  return std::ranges::count(*names, address.filename().native()) == 0
             ? absl::DataLossError(address.native() + " is missing.")
             : absl::UnavailableError(address.native() + " could not be opened.");
}

absl::Status UploadFile(ObjectStore& store, const Path& file, const Path& address,
                        const std::string& checksum, const Meter& meter) {
  ASSIGN_OR_RETURN(const File opened, File::Open(file, O_RDONLY));
  Checksummer sum;
  int64_t offset = 0;
  return store.Put(address, opened.size(), [&](std::span<char> next) {
    RETURN_IF_ERROR(opened.ReadAt(offset, std::ssize(next), next.data()));
    sum.Add({next.data(), next.size()});
    offset += std::ssize(next);
    if (offset == opened.size()) RETURN_IF_ERROR(Compare(sum, checksum, file));
    return meter(std::ssize(next));
  });
}

absl::Status DownloadFile(ObjectStore& store, const Path& address, int64_t bytes, const Path& file,
                          const std::string& checksum, const Meter& meter) {
  RETURN_IF_ERROR(MakeFolders(file.parent_path()));
  ASSIGN_OR_RETURN(File opened, File::Open(file, O_WRONLY | O_CREAT | O_TRUNC));
  Checksummer sum;
  RETURN_IF_ERROR(store.Get(address, 0, bytes, [&](std::string_view next) {
    sum.Add(next);
    const absl::Status written = opened.Write(next);
    return written.ok() ? meter(std::ssize(next)) : written;
  }));
  return Compare(sum, checksum, address);
}

absl::Status DownloadFolder(ObjectStore& store, const Path& folder, const Path& to,
                            const Meter& meter) {
  ASSIGN_OR_RETURN(const std::vector<ObjectStore::Object> objects, store.Walk(folder));
  return InParallel(objects, [&](const ObjectStore::Object& each) {
    if (!IsPlainPath(each.path)) return absl::OkStatus();
    return DownloadFile(store, folder / each.path, each.bytes, to / each.path, "", meter);
  });
}

}  // namespace ballast
