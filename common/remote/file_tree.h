// Files stored by content. A file is cut into chunks, each an object named by its SHA-256, so an
// upload can resume, and nothing is stored twice.
#pragma once

#include <memory>

#include "ballast/v1/records.pb.h"
#include "common/remote/server_store.h"

struct evp_md_ctx_st;

namespace ballast {

inline constexpr int64_t kTreeChunkBytes = 16 << 20;
inline constexpr int kMostTreeEntries = 20'000;

class Sha256 {
 public:
  Sha256();
  void Add(std::string_view data);
  // In hexadecimal.
  std::string Finish();

 private:
  std::shared_ptr<evp_md_ctx_st> state_;
};
std::string Sha256Of(std::string_view data);
bool IsSha256(std::string_view text);

int64_t BytesOf(const v1::FileTree& tree);
// The size of each, by its hash.
std::map<std::string, int64_t> ChunksOf(const v1::FileTree& tree);
// INVALID_ARGUMENT unless it can be unpacked, and only into its own folder.
absl::Status CheckTree(const v1::FileTree& tree);

// Lists and sizes what lies at `paths` in `folder`, and reads nothing yet. With `keep_links`, a
// link that stays inside the folder is stored as one. Others are followed.
absl::StatusOr<v1::FileTree> ListTree(const Path& folder, std::vector<std::string> paths,
                                      bool keep_links);
absl::Status HashTree(const Path& folder, v1::FileTree& tree, const Meter& meter);

// Puts the chunks that the server lacks, through `store`, and returns the tree's hash. `begin` is
// first told how many bytes those are.
absl::StatusOr<std::string> UploadTree(ServerStore& server, ObjectStore& store, const Path& folder,
                                       const v1::OpenUploadRequest& request,
                                       const std::function<void(int64_t)>& begin,
                                       const Meter& meter);

absl::StatusOr<v1::FileTree> ReadTree(ObjectStore& store, const Path& storage,
                                      const std::string& hash);
// Into a folder that holds none of it yet. A chunk that differs from its name is DATA_LOSS.
absl::Status DownloadTree(ObjectStore& store, const Path& storage, const v1::FileTree& tree,
                          const Path& to, const Meter& meter);

}  // namespace ballast
