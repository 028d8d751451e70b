#include "common/remote/file_tree.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/stat.h>
#include <unistd.h>

#include <set>

#include "absl/strings/escaping.h"
#include "common/base/parallel.h"
#include "common/base/proto_json.h"
#include "common/base/units.h"
#include "common/storage/folder_store.h"
#include "common/storage/job_folder.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;
using Entry = v1::FileTree::Entry;

// One place where a chunk lies.
struct Chunk {
  const Entry* file = nullptr;
  int index = 0;

  const std::string& hash() const { return file->chunks(index); }
  int64_t offset() const { return index * kTreeChunkBytes; }
  int64_t bytes() const { return std::min(kTreeChunkBytes, file->bytes() - offset()); }
};

std::vector<Chunk> PlacesOf(const v1::FileTree& tree) {
  std::vector<Chunk> chunks;
  for (const Entry& entry : tree.entries()) {
    for (int index = 0; index < entry.chunks_size(); ++index) chunks.emplace_back(&entry, index);
  }
  return chunks;
}

absl::Status TooManyEntries(std::string_view subject) {
  return Invalid(subject, " has more than the limit of ", kMostTreeEntries, " files.");
}

absl::Status PutChunk(ObjectStore& store, const Path& path, const Chunk& chunk, const Path& address,
                      const Meter& meter) {
  ASSIGN_OR_RETURN(const File file, File::Open(path, O_RDONLY));
  Sha256 sum;
  int64_t done = 0;
  return store.Put(address, chunk.bytes(), [&](std::span<char> next) {
    const absl::Status read = file.ReadAt(chunk.offset() + done, std::ssize(next), next.data());
    sum.Add({next.data(), next.size()});
    done += std::ssize(next);
    if (absl::IsDataLoss(read) ||
        (read.ok() && done == chunk.bytes() && sum.Finish() != chunk.hash())) {
      return Invalid(path.native(), " changed while it was being uploaded.");
    }
    return read.ok() ? meter(std::ssize(next)) : read;
  });
}

absl::Status GetChunk(ObjectStore& store, const Path& address, const Chunk& chunk, const Path& path,
                      const Meter& meter) {
  ASSIGN_OR_RETURN(File file, File::Open(path, O_WRONLY));
  if (lseek(file.fd(), chunk.offset(), SEEK_SET) < 0) return Errno(path.native());
  Sha256 sum;
  RETURN_IF_ERROR(store.Get(address, 0, chunk.bytes(), [&](std::string_view next) {
    sum.Add(next);
    const absl::Status written = file.Write(next);
    return written.ok() ? meter(std::ssize(next)) : written;
  }));
  if (sum.Finish() == chunk.hash()) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat(address.native(), ", a part of ", chunk.file->path(), ", is damaged."));
}

}  // namespace

Sha256::Sha256() : state_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  EVP_DigestInit_ex(state_.get(), EVP_sha256(), nullptr);
}

void Sha256::Add(std::string_view data) {
  EVP_DigestUpdate(state_.get(), data.data(), data.size());
}

std::string Sha256::Finish() {
  std::string digest(32, '\0');
  EVP_DigestFinal_ex(state_.get(), reinterpret_cast<unsigned char*>(digest.data()), nullptr);
  return absl::BytesToHexString(digest);
}

std::string Sha256Of(std::string_view data) {
  Sha256 sum;
  sum.Add(data);
  return sum.Finish();
}

bool IsSha256(std::string_view text) {
  return text.size() == 64 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

int64_t BytesOf(const v1::FileTree& tree) {
  int64_t bytes = 0;
  for (const Entry& entry : tree.entries()) bytes += entry.bytes();
  return bytes;
}

std::map<std::string, int64_t> ChunksOf(const v1::FileTree& tree) {
  std::map<std::string, int64_t> sizes;
  for (const Chunk& chunk : PlacesOf(tree)) sizes[chunk.hash()] = chunk.bytes();
  return sizes;
}

absl::Status CheckTree(const v1::FileTree& tree) {
  if (tree.entries_size() > kMostTreeEntries) return TooManyEntries("The upload");
  std::set<Path> leaves;
  std::string_view before;
  for (const Entry& entry : tree.entries()) {
    const bool is_file = !entry.is_folder() && entry.link().empty();
    const bool sized = entry.bytes() >= 0 && entry.bytes() <= (is_file ? INT64_MAX / 2 : 0) &&
                       entry.chunks_size() == CeilDiv(entry.bytes(), kTreeChunkBytes);
    bool sound = sized && IsPlainPath(entry.path()) && entry.path().size() < PATH_MAX &&
                 entry.path() > before && std::ranges::all_of(entry.chunks(), IsSha256);
    for (Path above = entry.path(); sound && !above.empty(); above = above.parent_path()) {
      sound = !leaves.contains(above);
    }
    if (!sound) return Invalid("The upload's entry \"", entry.path(), "\" is not valid.");
    if (!entry.is_folder() || !entry.link().empty()) leaves.emplace(entry.path());
    before = entry.path();
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::FileTree> ListTree(const Path& folder, std::vector<std::string> paths,
                                      bool keep_links) {
  if (std::ssize(paths) > kMostTreeEntries) return TooManyEntries(folder.native());
  std::ranges::sort(paths);
  v1::FileTree tree;
  for (const std::string& path : paths) {
    const Path whole = folder / path;
    std::error_code ignored;
    const std::string link = keep_links ? fs::read_symlink(whole, ignored) : "";
    if (AsUtf8(path + link) != path + link) {
      return Invalid(AsUtf8(whole.native()), " has a name that is not UTF-8.");
    }
    Entry entry;
    entry.set_path(path);
    struct stat info{};
    const bool found = stat(whole.c_str(), &info) == 0;
    const bool inside = !link.starts_with('/') &&
                        *(Path(path).parent_path() / link).lexically_normal().begin() != "..";
    if (!link.empty() && (inside || !S_ISREG(info.st_mode))) {
      entry.set_link(link);
    } else if (!found) {
      return Invalid(Errno(whole.native()).message());
    } else if (S_ISDIR(info.st_mode)) {
      entry.set_is_folder(true);
    } else if (S_ISREG(info.st_mode)) {
      entry.set_bytes(info.st_size);
      entry.set_executable((info.st_mode & S_IXUSR) != 0);
    } else {
      continue;
    }
    *tree.add_entries() = std::move(entry);
  }
  return tree;
}

absl::Status HashTree(const Path& folder, v1::FileTree& tree, const Meter& meter) {
  for (Entry& entry : *tree.mutable_entries()) {
    while (entry.chunks_size() < CeilDiv(entry.bytes(), kTreeChunkBytes)) entry.add_chunks();
  }
  return InParallel(PlacesOf(tree), [&](const Chunk& chunk) {
    Sha256 sum;
    const absl::Status read = LocalStore().Get(folder / chunk.file->path(), chunk.offset(),
                                               chunk.bytes(), [&](std::string_view next) {
                                                 sum.Add(next);
                                                 return meter(std::ssize(next));
                                               });
    // Each thread has a string of its own.
    const_cast<std::string&>(chunk.hash()) = sum.Finish();
    return read.ok() || absl::IsCancelled(read) ? read : Invalid(read.message());
  });
}

absl::StatusOr<std::string> UploadTree(ServerStore& server, ObjectStore& store, const Path& folder,
                                       const v1::OpenUploadRequest& request,
                                       const std::function<void(int64_t)>& begin,
                                       const Meter& meter) {
  ASSIGN_OR_RETURN(const v1::OpenUploadResponse opened,
                   server.Call(&ServerStore::Stub::OpenUpload, request));
  std::set<std::string> missing(opened.missing_chunks().begin(), opened.missing_chunks().end());
  std::vector<Chunk> chunks = PlacesOf(request.tree());
  std::erase_if(chunks, [&](const Chunk& chunk) { return missing.erase(chunk.hash()) == 0; });
  int64_t bytes = 0;
  for (const Chunk& chunk : chunks) bytes += chunk.bytes();
  begin(bytes);
  RETURN_IF_ERROR(InParallel(chunks, [&](const Chunk& chunk) {
    return PutChunk(store, folder / chunk.file->path(), chunk,
                    Path(opened.chunk_folder()) / chunk.hash(), meter);
  }));
  return opened.tree();
}

absl::StatusOr<v1::FileTree> ReadTree(ObjectStore& store, const Path& storage,
                                      const std::string& hash) {
  if (!IsSha256(hash)) return Invalid("An upload's tree must be a SHA-256 in hexadecimal.");
  const Path address = ChunkFolder(storage) / hash;
  ASSIGN_OR_RETURN(const std::string bytes, store.Read(address, kTreeChunkBytes));
  v1::FileTree tree;
  if (Sha256Of(bytes) != hash || !tree.ParseFromString(bytes)) {
    return absl::DataLossError(address.native() + ", the list of an upload's files, is damaged.");
  }
  RETURN_IF_ERROR(CheckTree(tree));
  return tree;
}

absl::Status DownloadTree(ObjectStore& store, const Path& storage, const v1::FileTree& tree,
                          const Path& to, const Meter& meter) {
  RETURN_IF_ERROR(MakeFolders(to));
  for (const Entry& entry : tree.entries()) {
    const Path path = to / entry.path();
    RETURN_IF_ERROR(MakeFolders(path.parent_path()));
    if (!entry.link().empty()) {
      if (symlink(entry.link().c_str(), path.c_str()) != 0) return Errno(path.native());
    } else if (entry.is_folder()) {
      RETURN_IF_ERROR(MakeFolders(path));
    } else {
      const mode_t mode = entry.executable() ? 0777 : 0666;
      RETURN_IF_ERROR(File::Open(path, O_WRONLY | O_CREAT | O_EXCL, mode).status());
    }
  }
  return InParallel(PlacesOf(tree), [&](const Chunk& chunk) {
    return GetChunk(store, ChunkFolder(storage) / chunk.hash(), chunk, to / chunk.file->path(),
                    meter);
  });
}

}  // namespace ballast
