#pragma once

#include "ballast/v1/storage.grpc.pb.h"
#include "common/rpc/rpc.h"
#include "common/storage/folder_store.h"
#include "server/api/auth.h"

namespace ballast {

// storage.proto describes each call. Objects stream through, and are never whole in memory.
class StorageService final : public v1::Storage::Service {
 public:
  StorageService(Core& core, const Tokens& tokens)
      : core_(core), tokens_(tokens), folder_(core.storage()) {}

  using Context = grpc::ServerContext;
  using Empty = google::protobuf::Empty;

  // For the web page: the store that has `address`, if the caller may read that.
  absl::StatusOr<ObjectStore*> StoreToRead(const v1::Token& caller, const std::string& address) {
    return StoreFor(caller, address, Use::kRead);
  }

  // object_calls.cc
  grpc::Status GetStorage(Context* context, const Empty* request,
                          v1::StorageInfo* response) override;
  grpc::Status PutObject(Context* context, grpc::ServerReader<v1::PutObjectRequest>* stream,
                         Empty* response) override;
  grpc::Status GetObject(Context* context, const v1::GetObjectRequest* request,
                         grpc::ServerWriter<v1::GetObjectResponse>* stream) override;
  grpc::Status ListObjects(Context* context, const v1::ListObjectsRequest* request,
                           grpc::ServerWriter<v1::ObjectInfo>* stream) override;
  grpc::Status DeleteObject(Context* context, const v1::DeleteObjectRequest* request,
                            Empty* response) override;

  // upload_calls.cc. The web page shares Probe.
  absl::Status Probe(const v1::Inputs& request, v1::Inputs& response);
  grpc::Status ListInputs(Context* context, const v1::ListInputsRequest* request,
                          v1::Inputs* response) override;
  grpc::Status ProbeInputs(Context* context, const v1::Inputs* request,
                           v1::Inputs* response) override;
  grpc::Status OpenUpload(Context* context, const v1::OpenUploadRequest* request,
                          v1::OpenUploadResponse* response) override;

 private:
  enum class Use : uint8_t { kRead, kWrite };

  // Every call goes through here. It is for agents and submitters.
  grpc::Status Serve(const Context& context,
                     const std::function<absl::Status(const v1::Token& caller)>& call);
  // The store that has `address`, if the caller may use that so.
  absl::StatusOr<ObjectStore*> StoreFor(const v1::Token& caller, const std::string& address,
                                        Use use);
  // Empty unless it is a chunk's.
  std::string HashIn(const std::string& address) const;
  bool IsNamedByAJob(const std::string& address);
  absl::Status CheckIsOpen(const std::string& job);

  Core& core_;
  const Tokens& tokens_;
  FolderStore folder_;
};

inline bool IsNode(const v1::Token& caller) {
  return caller.role() == v1::Token::AGENT || caller.role() == v1::Token::ADMIN;
}

}  // namespace ballast
