// Where jobs' files last: a folder, a bucket, or either of them through the server.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/base/files.h"

namespace ballast {

inline constexpr std::string_view kS3Scheme = "s3://";
inline bool IsS3(const Path& address) { return address.native().starts_with(kS3Scheme); }

// Whether `path` is relative, and has no empty, "." or ".." part.
bool IsPlainPath(std::string_view path);
// Whether `path` is `folder` or lies in it, by their text alone.
bool IsWithin(std::string_view path, std::string_view folder);

// An address is an absolute path, or s3://BUCKET/KEY. NOT_FOUND means that the store answered and
// lacks it; a store that does not answer is UNAVAILABLE. Thread-safe.
class ObjectStore {
 public:
  struct Object {
    // From the folder that was listed.
    std::string path;
    int64_t bytes = 0;
    absl::Time modified;
  };
  // Both get the bytes once, in order. An error ends the transfer, and is its result.
  using Source = std::function<absl::Status(std::span<char> next)>;
  using Sink = std::function<absl::Status(std::string_view next)>;

  virtual ~ObjectStore() = default;

  // The object appears whole and durable, or not at all.
  virtual absl::Status Put(const Path& address, int64_t bytes, const Source& source) = 0;
  // DATA_LOSS if the object ends too soon.
  virtual absl::Status Get(const Path& address, int64_t offset, int64_t bytes,
                           const Sink& sink) = 0;
  virtual absl::StatusOr<Object> Stat(const Path& address) = 0;
  // Of the objects and folders in it.
  virtual absl::StatusOr<std::vector<std::string>> Names(const Path& folder) = 0;
  // All objects below it.
  virtual absl::StatusOr<std::vector<Object>> Walk(const Path& folder) = 0;
  // An object, or a folder with all in it. It need not exist.
  virtual absl::Status Delete(const Path& address) = 0;
  // Frees what writes to `folder` have left that began before then and never ended.
  virtual absl::Status AbortUploads(const Path& folder, absl::Time before) = 0;

  absl::Status Write(const Path& address, std::string_view content);
  // Refuses an object of more than `limit` bytes.
  absl::StatusOr<std::string> Read(const Path& address, int64_t limit);
  // As the function of that name in common/base/files.h.
  absl::Status Missing(const Path& address);
};

// Told of the bytes that have moved since its last call. An error ends the transfer.
using Meter = std::function<absl::Status(int64_t bytes)>;

// With a `checksum`, a file that differs from it is DATA_LOSS, and never appears.
absl::Status UploadFile(ObjectStore& store, const Path& file, const Path& address,
                        const std::string& checksum, const Meter& meter);
absl::Status DownloadFile(ObjectStore& store, const Path& address, int64_t bytes, const Path& file,
                          const std::string& checksum, const Meter& meter);
// All objects below `folder`.
absl::Status DownloadFolder(ObjectStore& store, const Path& folder, const Path& to,
                            const Meter& meter);

}  // namespace ballast
