// Checksums, written "xxh3:" and sixteen hexadecimal digits.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "ballast/v1/records.pb.h"
#include "common/base/files.h"

struct XXH3_state_s;

namespace ballast {

// The checksum of data that arrives in pieces.
class Checksummer {
 public:
  Checksummer();
  void Add(std::string_view data);
  std::string Finish() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

// Writes a file, and makes its record on the way.
class RecordingWriter {
 public:
  // The file must not exist. Its folder is made if need be, but not that one's parent.
  static absl::StatusOr<RecordingWriter> Create(const Path& path);

  int64_t bytes() const { return bytes_; }
  const Path& path() const { return file_.path(); }

  absl::Status Append(std::string_view data);
  // For a whole large file from page-aligned memory. It goes around the page cache where
  // the filesystem allows, since copying it there would take a core from training.
  absl::Status AppendDirectly(std::string_view data);
  // Syncs the file. The record's path is the file's own name.
  absl::StatusOr<v1::FileRecord> Finish();

 private:
  explicit RecordingWriter(File file) : file_(std::move(file)) {}

  File file_;
  Checksummer checksum_;
  int64_t bytes_ = 0;
};

std::string Checksum(std::string_view data);

// The same on every machine and in every release, unlike std::hash.
uint64_t StableHash(std::string_view data, uint64_t seed);

// Reads `folder`/`name` whole.
absl::StatusOr<v1::FileRecord> RecordFile(const Path& folder, const std::string& name);
// DATA_LOSS if the file differs from its record, or the folder is there without it.
absl::Status VerifyFile(const Path& folder, const v1::FileRecord& record);

}  // namespace ballast
