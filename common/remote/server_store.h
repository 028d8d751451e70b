#pragma once

#include <memory>

#include "ballast/v1/storage.grpc.pb.h"
#include "common/storage/object_store.h"

namespace ballast {

// The most that one message of an object's stream holds.
inline constexpr int64_t kStreamPieceBytes = 1 << 20;

// The server's storage, through its Storage service. Nothing is tried twice.
class ServerStore final : public ObjectStore {
 public:
  using Stub = v1::Storage::Stub;

  ServerStore(const std::shared_ptr<grpc::Channel>& channel, std::string token)
      : stub_(v1::Storage::NewStub(channel)), token_(std::move(token)) {}

  absl::Status Put(const Path& address, int64_t bytes, const Source& source) override;
  absl::Status Get(const Path& address, int64_t offset, int64_t bytes, const Sink& sink) override;
  absl::StatusOr<Object> Stat(const Path& address) override;
  absl::StatusOr<std::vector<std::string>> Names(const Path& folder) override;
  absl::StatusOr<std::vector<Object>> Walk(const Path& folder) override;
  absl::Status Delete(const Path& address) override;
  // That is left to the server.
  absl::Status AbortUploads(const Path& folder, absl::Time before) override;

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request) {
    Response response;
    RETURN_IF_ERROR(StatusOf(((*stub_).*method)(Context().get(), request, &response)));
    return response;
  }

 private:
  std::unique_ptr<grpc::ClientContext> Context() const;
  static absl::Status StatusOf(const grpc::Status& status);
  absl::StatusOr<std::vector<Object>> List(const Path& address,
                                           v1::ListObjectsRequest::Depth depth);

  std::unique_ptr<Stub> stub_;
  std::string token_;
};

}  // namespace ballast
