#include "server/storage/upload_index.h"

#include <set>

#include "absl/time/clock.h"
#include "common/base/parallel.h"
#include "common/base/units.h"
#include "common/remote/file_tree.h"
#include "common/remote/s3_store.h"
#include "common/storage/job_folder.h"

namespace ballast {
namespace {

absl::StatusOr<std::vector<ObjectStore::Object>> AllIn(ObjectStore& store, const Path& folder) {
  absl::StatusOr<std::vector<ObjectStore::Object>> objects = store.Walk(folder);
  if (absl::IsNotFound(objects.status())) return std::vector<ObjectStore::Object>();
  return objects;
}

}  // namespace

UploadIndex::UploadIndex(Path storage, Limits limits)
    : storage_(std::move(storage)), limits_(limits), store_(StoreOf(storage_)) {}

absl::Status UploadIndex::CheckSize(int64_t bytes) const {
  if (bytes >= 0 && bytes <= limits_.most_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("An upload of ", FormatBytes(bytes),
                                                   " is past the server's --max-upload-size of ",
                                                   FormatBytes(limits_.most_bytes), "."));
}

absl::StatusOr<std::vector<std::string>> UploadIndex::FindMissing(const v1::FileTree& tree) {
  const std::string encoded = tree.SerializeAsString();
  std::map<std::string, int64_t> sizes = ChunksOf(tree);
  sizes[Sha256Of(encoded)] = std::ssize(encoded);
  {
    const std::scoped_lock lock(mutex_);
    std::erase_if(sizes, [&](const auto& entry) {
      Chunk& chunk = chunks_[entry.first];
      chunk.wanted = absl::Now();
      if (!chunk.stored) chunk.bytes = entry.second;
      return chunk.stored;
    });
  }
  std::vector<std::string> missing;
  const auto look = [&](const auto& entry) {
    const absl::StatusOr<ObjectStore::Object> found =
        store_.Stat(ChunkFolder(storage_) / entry.first);
    if (!found.ok() && !absl::IsNotFound(found.status())) return found.status();
    const std::scoped_lock lock(mutex_);
    if (found.ok() && found->bytes == entry.second) {
      chunks_[entry.first].stored = true;
    } else {
      missing.push_back(entry.first);
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(InParallel(sizes, look, /*most_threads=*/16));
  return missing;
}

absl::StatusOr<v1::OpenUploadResponse> UploadIndex::Open(const v1::FileTree& tree) {
  RETURN_IF_ERROR(CheckTree(tree));
  RETURN_IF_ERROR(CheckSize(BytesOf(tree)));
  const std::string encoded = tree.SerializeAsString();
  v1::OpenUploadResponse response;
  response.set_tree(Sha256Of(encoded));
  response.set_chunk_folder(ChunkFolder(storage_));
  ASSIGN_OR_RETURN(std::vector<std::string> missing, FindMissing(tree));
  if (std::erase(missing, response.tree()) > 0) {
    RETURN_IF_ERROR(store_.Write(ChunkFolder(storage_) / response.tree(), encoded));
    NoteStored(response.tree());
  }
  response.mutable_missing_chunks()->Assign(missing.begin(), missing.end());
  return response;
}

bool UploadIndex::Expects(const std::string& hash, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto chunk = chunks_.find(hash);
  return chunk != chunks_.end() && chunk->second.bytes == bytes;
}

void UploadIndex::NoteStored(const std::string& hash) {
  const std::scoped_lock lock(mutex_);
  if (const auto chunk = chunks_.find(hash); chunk != chunks_.end()) chunk->second.stored = true;
}

absl::Status UploadIndex::PutChunk(std::string_view data) {
  const std::string hash = Sha256Of(data);
  if (!Expects(hash, std::ssize(data))) {
    return absl::FailedPreconditionError(
        "No upload that is open has this chunk. A file has changed, or the server has restarted.");
  }
  RETURN_IF_ERROR(store_.Write(ChunkFolder(storage_) / hash, data));
  NoteStored(hash);
  return absl::OkStatus();
}

absl::Status UploadIndex::CheckWhole(const Uploads& uploads) {
  for (const v1::Upload& upload : uploads) {
    const std::string_view path = upload.path();
    if (!upload.folder().starts_with('/') || !IsWithin(path, upload.folder())) {
      return Invalid("The upload of ", path, " must name a folder that it lies in.");
    }
    const absl::StatusOr<v1::FileTree> tree = ReadTree(store_, storage_, upload.tree());
    if (tree.ok()) {
      ASSIGN_OR_RETURN(const std::vector<std::string> missing, FindMissing(*tree));
      if (missing.empty()) continue;
    } else if (!absl::IsNotFound(tree.status())) {
      return tree.status();
    }
    return absl::FailedPreconditionError(absl::StrCat("The upload of ", path, " is not whole."));
  }
  return absl::OkStatus();
}

absl::Status UploadIndex::Refer(const std::string& job, const std::string& tree) {
  return store_.Write(ReferenceFolder(storage_) / job / tree, "");
}

absl::Status UploadIndex::Release(const std::string& job) {
  return store_.Delete(ReferenceFolder(storage_) / job);
}

absl::Status UploadIndex::Sweep() {
  const absl::Time before = absl::Now() - limits_.expiry;
  // Whatever a job comes to refer to from here on is asked for first, and so is in chunks_.
  {
    const std::scoped_lock lock(mutex_);
    std::erase_if(chunks_, [&](const auto& entry) { return entry.second.wanted < before; });
  }
  RETURN_IF_ERROR(store_.AbortUploads(storage_, before));
  ASSIGN_OR_RETURN(const auto chunks, AllIn(store_, ChunkFolder(storage_)));
  if (chunks.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto references, AllIn(store_, ReferenceFolder(storage_)));
  std::set<std::string> needed;
  for (const ObjectStore::Object& reference : references) {
    const std::string hash = Path(reference.path).filename();
    if (!needed.insert(hash).second) continue;
    ASSIGN_OR_RETURN(const v1::FileTree tree, ReadTree(store_, storage_, hash));
    for (const auto& [chunk, bytes] : ChunksOf(tree)) needed.insert(chunk);
  }
  for (const ObjectStore::Object& chunk : chunks) {
    if (!IsSha256(chunk.path) || needed.contains(chunk.path) || chunk.modified >= before) continue;
    const std::scoped_lock lock(mutex_);
    if (!chunks_.contains(chunk.path))
      RETURN_IF_ERROR(store_.Delete(ChunkFolder(storage_) / chunk.path));
  }
  return absl::OkStatus();
}

}  // namespace ballast
