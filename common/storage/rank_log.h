// A log of bounded size. Part 0 is `rank-R.log` and part N `rank-R.log.N`; the first and the last
// two are kept. Nothing is renamed, so an offset means the same to a reader at any time.
#pragma once

#include <optional>
#include <string>

#include "common/base/files.h"
#include "common/storage/object_store.h"

namespace ballast {

inline constexpr int64_t kLogPartBytes = 16 << 20;

class LogWriter {
 public:
  explicit LogWriter(Path log, int64_t part_bytes = kLogPartBytes)
      : log_(std::move(log)), part_bytes_(part_bytes) {}

  // What cannot be written, as on a full disk, is lost.
  void Write(std::string_view data);

 private:
  Path log_;
  int64_t part_bytes_;
  int64_t written_ = 0;
  std::optional<File> part_;
};

struct LogPiece {
  int64_t offset = 0;
  std::string data;
};

// Up to `limit` bytes from `offset`, or from the next that is still kept. With no offset, the
// log's end. A log that does not exist is empty.
absl::StatusOr<LogPiece> ReadLogPiece(ObjectStore& store, const Path& log,
                                      std::optional<int64_t> offset, int64_t limit,
                                      int64_t part_bytes = kLogPartBytes);

}  // namespace ballast
