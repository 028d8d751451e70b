#include "worker/trainer/checkpoint/reader.h"

#include <algorithm>

namespace ballast {

absl::StatusOr<CheckpointReader> CheckpointReader::Open(const Path& folder) {
  CheckpointReader reader;
  reader.folder_ = folder;
  ASSIGN_OR_RETURN(reader.manifest_, ReadManifest(folder));
  for (const v1::FileRecord& file : reader.manifest_.files()) {
    absl::StatusOr<SafetensorsReader> shard = SafetensorsReader::Open(folder / file.path());
    if (absl::IsNotFound(shard.status())) return Missing(folder / file.path());
    RETURN_IF_ERROR(shard.status());
    reader.shards_.push_back(*std::move(shard));
  }
  return reader;
}

absl::Status CheckpointReader::Verify(int part, int parts) const {
  for (int i = part; i < manifest_.files_size(); i += parts) {
    RETURN_IF_ERROR(VerifyFile(folder_, manifest_.files(i)));
  }
  return absl::OkStatus();
}

absl::Status CheckpointReader::Read(const std::string& name, DType type, int64_t begin,
                                    int64_t count, void* out) const {
  char* next = static_cast<char*>(out);
  for (const SafetensorsReader& shard : shards_) {
    const SafetensorsReader::Entry* piece = shard.Find(name);
    if (piece == nullptr) continue;
    if (piece->type != type) break;
    const int64_t skipped = std::min(begin, Elements(piece->shape));
    const int64_t taken = std::min(count, Elements(piece->shape) - skipped);
    RETURN_IF_ERROR(shard.Read(*piece, skipped, taken, next));
    begin -= skipped;
    count -= taken;
    next += taken * SizeOf(type);
    if (count == 0) return absl::OkStatus();
  }
  return absl::DataLossError(absl::StrCat(folder_.native(), " lacks all or part of ", name, "."));
}

}  // namespace ballast
