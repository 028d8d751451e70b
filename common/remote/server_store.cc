#include "common/remote/server_store.h"

#include "common/base/units.h"
#include "common/rpc/rpc.h"
#include "common/storage/checksum.h"

namespace ballast {

std::unique_ptr<grpc::ClientContext> ServerStore::Context() const {
  auto context = std::make_unique<grpc::ClientContext>();
  AddToken(*context, token_);
  return context;
}

absl::Status ServerStore::StatusOf(const grpc::Status& status) {
  // A server that shuts down cancels its calls.
  if (status.error_code() != grpc::CANCELLED) return FromGrpc(status);
  return absl::UnavailableError("the server has gone");
}

absl::Status ServerStore::Put(const Path& address, int64_t bytes, const Source& source) {
  const auto context = Context();
  google::protobuf::Empty nothing;
  const auto stream = stub_->PutObject(context.get(), &nothing);
  v1::PutObjectRequest piece;
  piece.set_address(address);
  piece.set_bytes(bytes);
  Checksummer sum;
  absl::Status read;
  int64_t left = bytes;
  do {
    std::string& data = *piece.mutable_data();
    data.resize(std::min(left, kStreamPieceBytes));
    if (!data.empty()) read = source(data);
    sum.Add(data);
    left -= std::ssize(data);
    if (left == 0) piece.set_checksum(sum.Finish());
  } while (read.ok() && stream->Write(piece) && left > 0);
  read.ok() ? static_cast<void>(stream->WritesDone()) : context->TryCancel();
  read.Update(StatusOf(stream->Finish()));
  return read;
}

absl::Status ServerStore::Get(const Path& address, int64_t offset, int64_t bytes,
                              const Sink& sink) {
  v1::GetObjectRequest request;
  request.set_address(address);
  request.set_offset(offset);
  request.set_bytes(bytes);
  const auto context = Context();
  const auto stream = stub_->GetObject(context.get(), request);
  absl::Status taken;
  for (v1::GetObjectResponse piece; taken.ok() && stream->Read(&piece);) taken = sink(piece.data());
  if (!taken.ok()) context->TryCancel();
  taken.Update(StatusOf(stream->Finish()));
  return taken;
}

absl::StatusOr<std::vector<ObjectStore::Object>> ServerStore::List(
    const Path& address, v1::ListObjectsRequest::Depth depth) {
  v1::ListObjectsRequest request;
  request.set_address(address);
  request.set_depth(depth);
  const auto context = Context();
  const auto stream = stub_->ListObjects(context.get(), request);
  std::vector<Object> objects;
  for (v1::ObjectInfo each; stream->Read(&each);) {
    objects.emplace_back(each.path(), each.bytes(), FromProto(each.modify_time()));
  }
  RETURN_IF_ERROR(StatusOf(stream->Finish()));
  return objects;
}

absl::StatusOr<ObjectStore::Object> ServerStore::Stat(const Path& address) {
  ASSIGN_OR_RETURN(const std::vector<Object> one,
                   List(address, v1::ListObjectsRequest::DEPTH_UNSPECIFIED));
  if (one.empty()) return absl::InternalError("The server described no object.");
  return one.front();
}

absl::StatusOr<std::vector<std::string>> ServerStore::Names(const Path& folder) {
  ASSIGN_OR_RETURN(const std::vector<Object> objects, List(folder, v1::ListObjectsRequest::NAMES));
  std::vector<std::string> names;
  names.reserve(objects.size());
  for (const Object& object : objects) names.push_back(object.path);
  return names;
}

absl::StatusOr<std::vector<ObjectStore::Object>> ServerStore::Walk(const Path& folder) {
  return List(folder, v1::ListObjectsRequest::ALL);
}

absl::Status ServerStore::Delete(const Path& address) {
  v1::DeleteObjectRequest request;
  request.set_address(address);
  return Call(&Stub::DeleteObject, request).status();
}

absl::Status ServerStore::AbortUploads(const Path& /*folder*/, absl::Time /*before*/) {
  return absl::UnimplementedError("Only the server cleans up.");
}

}  // namespace ballast
