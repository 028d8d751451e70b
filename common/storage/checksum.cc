#include "common/storage/checksum.h"

#include <fcntl.h>
#include <unistd.h>
#include <xxhash.h>

#include "absl/strings/str_format.h"

namespace ballast {

Checksummer::Checksummer() : state_(XXH3_createState(), XXH3_freeState) {
  XXH3_64bits_reset(state_.get());
}

void Checksummer::Add(std::string_view data) {
  XXH3_64bits_update(state_.get(), data.data(), data.size());
}

std::string Checksummer::Finish() const {
  return absl::StrFormat("xxh3:%016x", XXH3_64bits_digest(state_.get()));
}

absl::StatusOr<RecordingWriter> RecordingWriter::Create(const Path& path) {
  RETURN_IF_ERROR(MakeFolder(path.parent_path()));
  ASSIGN_OR_RETURN(File file, File::Open(path, O_WRONLY | O_CREAT | O_EXCL));
  return RecordingWriter(std::move(file));
}

absl::Status RecordingWriter::Append(std::string_view data) {
  checksum_.Add(data);
  bytes_ += std::ssize(data);
  return file_.Write(data);
}

absl::Status RecordingWriter::AppendDirectly(std::string_view data) {
  constexpr size_t kChunkBytes = 8 << 20;
  if (data.size() >= kChunkBytes && fcntl(file_.fd(), F_SETFL, O_DIRECT) == 0) {
    // After a refusal or a short write, the ordinary way finds out what is wrong, if anything.
    for (ssize_t put = kChunkBytes; put == kChunkBytes && data.size() >= kChunkBytes;) {
      put = std::max<ssize_t>(0, write(file_.fd(), data.data(), kChunkBytes));
      checksum_.Add(data.substr(0, put));
      bytes_ += put;
      data.remove_prefix(put);
    }
    fcntl(file_.fd(), F_SETFL, 0);
  }
  return Append(data);
}

absl::StatusOr<v1::FileRecord> RecordingWriter::Finish() {
  RETURN_IF_ERROR(file_.Sync());
  v1::FileRecord record;
  record.set_path(path().filename());
  record.set_bytes(bytes_);
  record.set_checksum(checksum_.Finish());
  return record;
}

std::string Checksum(std::string_view data) {
  Checksummer sum;
  sum.Add(data);
  return sum.Finish();
}

uint64_t StableHash(std::string_view data, uint64_t seed) {
  return XXH3_64bits_withSeed(data.data(), data.size(), seed);
}

absl::StatusOr<v1::FileRecord> RecordFile(const Path& folder, const std::string& name) {
  constexpr int64_t kChunkBytes = 1 << 20;
  ASSIGN_OR_RETURN(const File file, File::Open(folder / name, O_RDONLY));
  Checksummer sum;
  for (int64_t offset = 0; offset < file.size(); offset += kChunkBytes) {
    ASSIGN_OR_RETURN(const std::string chunk, file.ReadUpTo(offset, kChunkBytes));
    sum.Add(chunk);
  }
  v1::FileRecord record;
  record.set_path(name);
  record.set_bytes(file.size());
  record.set_checksum(sum.Finish());
  return record;
}

absl::Status VerifyFile(const Path& folder, const v1::FileRecord& record) {
  const std::string path = folder / record.path();
  const absl::StatusOr<v1::FileRecord> found = RecordFile(folder, record.path());
  if (absl::IsNotFound(found.status())) {
    const absl::Status missing = Missing(path);
    // A script's subfolder may have gone with it.
    const absl::Status top = Missing(folder / *Path(record.path()).begin());
    return absl::IsDataLoss(top) ? top : missing;
  }
  RETURN_IF_ERROR(found.status());
  if (found->bytes() != record.bytes()) {
    return absl::DataLossError(
        absl::StrCat(path, " has ", found->bytes(), " bytes instead of ", record.bytes(), "."));
  }
  if (found->checksum() != record.checksum()) {
    return absl::DataLossError(path + " does not match its checksum.");
  }
  return absl::OkStatus();
}

}  // namespace ballast
