#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "common/remote/inputs.h"
#include "common/storage/object_store.h"

namespace ballast {

// Keeps track of the chunks of uploads (common/remote/file_tree.h), and deletes those that no job
// needs. Thread-safe.
class UploadIndex {
 public:
  struct Limits {
    // Of one upload, and of one object.
    int64_t most_bytes = int64_t{1} << 40;
    // What no job refers to is kept this long after it was last asked for.
    absl::Duration expiry = absl::Hours(24);
  };

  UploadIndex(Path storage, Limits limits);

  const Limits& limits() const { return limits_; }
  // RESOURCE_EXHAUSTED past the limit.
  absl::Status CheckSize(int64_t bytes) const;

  absl::StatusOr<v1::OpenUploadResponse> Open(const v1::FileTree& tree);
  // Whether Open has asked for such a chunk.
  bool Expects(const std::string& hash, int64_t bytes);
  void NoteStored(const std::string& hash);
  // Stores a chunk that is whole in memory. FAILED_PRECONDITION unless it is expected.
  absl::Status PutChunk(std::string_view data);

  // FAILED_PRECONDITION unless all their chunks are stored.
  absl::Status CheckWhole(const Uploads& uploads);
  // Keeps the tree until Release.
  absl::Status Refer(const std::string& job, const std::string& tree);
  absl::Status Release(const std::string& job);

  // Deletes the chunks that have expired, and what broken uploads have left.
  absl::Status Sweep();

 private:
  struct Chunk {
    int64_t bytes = 0;
    bool stored = false;
    absl::Time wanted;
  };

  // Keeps the tree and its chunks from a sweep, and returns those that are not stored.
  absl::StatusOr<std::vector<std::string>> FindMissing(const v1::FileTree& tree);

  Path storage_;
  Limits limits_;
  ObjectStore& store_;
  std::mutex mutex_;
  std::map<std::string, Chunk> chunks_;
};

}  // namespace ballast
