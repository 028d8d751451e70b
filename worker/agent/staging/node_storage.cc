#include "worker/agent/staging/node_storage.h"

#include "common/base/proto_json.h"
#include "common/remote/s3_store.h"
#include "common/storage/folder_store.h"
#include "common/storage/job_folder.h"

namespace ballast {

std::string WhyUnseen(ObjectStore& store, const Path& storage, const std::string& wanted_id) {
  const absl::StatusOr<std::string> id = ReadStorageId(store, storage);
  if (id.ok() && (wanted_id.empty() || *id == wanted_id)) return "";
  return AsUtf8(absl::StrCat("it cannot see the server's storage ", IsS3(storage) ? "" : "folder ",
                             storage.native(), " (",
                             id.ok() ? "it has another of that name" : id.status().message(), ")"));
}

NodeStorage::NodeStorage(const v1::StorageInfo& storage, ServerStore& server, ScratchSpace& scratch)
    : server_(server), scratch_(scratch), store_(&server) {
  const bool in_bucket = IsS3(storage.address());
  if (in_bucket && !HasS3Credentials()) {
    why_ = "it has no credentials for the bucket";
    return;
  }
  if (in_bucket) bucket_ = OpenS3Store(S3Endpoint().empty() ? storage.endpoint() : S3Endpoint());
  ObjectStore& direct = in_bucket ? *bucket_ : LocalStore();
  why_ = WhyUnseen(direct, storage.address(), storage.id());
  if (!why_.empty()) return;
  store_ = &direct;
  access_ = in_bucket ? v1::Node::BUCKET : v1::Node::FOLDER;
}

ObjectStore& NodeStorage::inputs() const {
  if (access_ == v1::Node::BUCKET) return *bucket_;
  // Credentials that do not open the storage's bucket are likely for something else.
  return !bucket_ && HasS3Credentials() ? StoreOf(Path(kS3Scheme)) : server_;
}

}  // namespace ballast
