// StorageService: the calls that move objects, and who may make them.
#include "common/base/proto_json.h"
#include "common/base/units.h"
#include "common/remote/file_tree.h"
#include "common/remote/s3_store.h"
#include "common/storage/checksum.h"
#include "common/storage/job_folder.h"
#include "server/api/pages.h"
#include "server/api/storage_service.h"

namespace ballast {
namespace {

using Depth = v1::ListObjectsRequest;

std::string_view BucketOf(std::string_view address) {
  return address.substr(0, address.find('/', kS3Scheme.size()));
}

// A PutObject's stream, as a store's source. Its last read fails unless all of it was right.
class Incoming {
 public:
  Incoming(grpc::ServerReader<v1::PutObjectRequest>& stream, v1::PutObjectRequest first,
           std::string chunk_hash)
      : stream_(stream),
        piece_(std::move(first)),
        chunk_hash_(std::move(chunk_hash)),
        left_(piece_.bytes()) {}

  absl::Status Fill(std::span<char> next) {
    for (std::span<char> rest = next; !rest.empty();) {
      if (taken_ == piece_.data().size()) {
        if (!stream_.Read(&piece_)) return absl::CancelledError("The upload was cut off.");
        taken_ = 0;
      }
      const size_t count = piece_.data().copy(rest.data(), rest.size(), taken_);
      taken_ += count;
      rest = rest.subspan(count);
    }
    const std::string_view bytes(next.data(), next.size());
    chunk_hash_.empty() ? checksum_.Add(bytes) : hash_.Add(bytes);
    left_ -= std::ssize(next);
    if (left_ > 0) return absl::OkStatus();
    if (taken_ != piece_.data().size()) return Invalid("The upload is longer than it said.");
    if (chunk_hash_.empty() ? checksum_.Finish() == piece_.checksum()
                            : hash_.Finish() == chunk_hash_) {
      return absl::OkStatus();
    }
    return absl::DataLossError("The upload does not match its checksum.");
  }

 private:
  grpc::ServerReader<v1::PutObjectRequest>& stream_;
  v1::PutObjectRequest piece_;
  std::string chunk_hash_;
  int64_t left_;
  size_t taken_ = 0;
  Checksummer checksum_;
  Sha256 hash_;
};

}  // namespace

grpc::Status StorageService::Serve(const Context& context,
                                   const std::function<absl::Status(const v1::Token&)>& call) {
  const std::string_view header = AuthorizationIn(context.client_metadata());
  absl::StatusOr<v1::Token> caller = tokens_.Check(header, Right::kConnectNode);
  if (!caller.ok()) caller = tokens_.Check(header, Right::kSubmit);
  return ToGrpc(caller.ok() ? call(*caller) : caller.status());
}

std::string StorageService::HashIn(const std::string& address) const {
  const std::string name = Path(address).filename();
  return IsSha256(name) && address == (ChunkFolder(core_.storage()) / name).native() ? name : "";
}

bool StorageService::IsNamedByAJob(const std::string& address) {
  bool named = false;
  core_.Inspect([&](const Cluster& cluster) {
    for (const auto& [id, record] : cluster.jobs()) {
      if (record.running().kind() != Running::PREPARATION) continue;
      v1::JobSpec spec = record.job().spec();
      for (const InputField& field : InputFieldsOf(spec)) {
        named = named || (IsS3(*field.path) && BucketOf(*field.path) == BucketOf(address));
      }
    }
  });
  return named;
}

absl::Status StorageService::CheckIsOpen(const std::string& job) {
  ASSIGN_OR_RETURN(const v1::JobRecord record, ReadRecord(core_, job));
  if (record.closed_reason().empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(record.closed_reason());
}

absl::StatusOr<ObjectStore*> StorageService::StoreFor(const v1::Token& caller,
                                                      const std::string& address, Use use) {
  const std::string& storage = core_.storage().native();
  ObjectStore* store = IsS3(address) ? &StoreOf(address) : &folder_;
  absl::Status denied = absl::PermissionDeniedError(absl::StrCat(
      "This token may not ", use == Use::kRead ? "read " : "write ", AsUtf8(address), "."));
  if (!address.starts_with(storage + "/")) {
    const bool allowed =
        use == Use::kRead && IsNode(caller) && IsS3(address) && IsNamedByAJob(address);
    return allowed ? absl::StatusOr<ObjectStore*>(store) : denied;
  }
  const Path inner = address.substr(storage.size() + 1);
  if (!IsPlainPath(inner.native())) return denied;
  if (use == Use::kRead && (IsNode(caller) || !HashIn(address).empty())) return store;
  const std::string job = *inner.begin();
  if (!job.starts_with("job-")) return denied;
  if (use == Use::kWrite) {
    if (!IsNode(caller) || !inner.has_parent_path()) return denied;
    RETURN_IF_ERROR(CheckIsOpen(job));
    return store;
  }
  ASSIGN_OR_RETURN(const v1::JobRecord record, ReadRecord(core_, job));
  RETURN_IF_ERROR(CheckOwner(caller, record.job()));
  return store;
}

grpc::Status StorageService::GetStorage(Context* context, const Empty* /*request*/,
                                        v1::StorageInfo* response) {
  return Serve(*context, [&](const v1::Token& /*caller*/) {
    const Path& storage = core_.storage();
    response->set_address(storage);
    response->set_max_upload_bytes(core_.uploads().limits().most_bytes);
    if (IsS3(storage)) response->set_endpoint(S3Endpoint());
    // While it is away, a node would take itself for one that never sees it.
    const absl::StatusOr<std::string> id = ReadStorageId(StoreOf(storage), storage);
    if (!id.ok())
      return absl::UnavailableError(absl::StrCat("its storage is away: ", id.status().message()));
    response->set_id(*id);
    return absl::OkStatus();
  });
}

grpc::Status StorageService::PutObject(Context* context,
                                       grpc::ServerReader<v1::PutObjectRequest>* stream,
                                       Empty* /*response*/) {
  return Serve(*context, [&](const v1::Token& caller) -> absl::Status {
    v1::PutObjectRequest first;
    if (!stream->Read(&first)) return Invalid("The upload has no address.");
    const std::string address = first.address();
    const int64_t bytes = first.bytes();
    const std::string hash = HashIn(address);
    RETURN_IF_ERROR(core_.uploads().CheckSize(bytes));
    ASSIGN_OR_RETURN(ObjectStore * store,
                     StoreFor(caller, address, hash.empty() ? Use::kWrite : Use::kRead));
    // UNAVAILABLE has the client begin again, as it must after a restart of the server.
    if (!hash.empty() && (bytes == 0 || !core_.uploads().Expects(hash, bytes))) {
      return absl::UnavailableError("No upload that is open has this chunk.");
    }
    Incoming incoming(*stream, std::move(first), hash);
    RETURN_IF_ERROR(
        store->Put(address, bytes, [&](std::span<char> next) { return incoming.Fill(next); }));
    core_.uploads().NoteStored(hash);
    return absl::OkStatus();
  });
}

grpc::Status StorageService::GetObject(Context* context, const v1::GetObjectRequest* request,
                                       grpc::ServerWriter<v1::GetObjectResponse>* stream) {
  return Serve(*context, [&](const v1::Token& caller) -> absl::Status {
    ASSIGN_OR_RETURN(ObjectStore * store, StoreFor(caller, request->address(), Use::kRead));
    if (request->offset() < 0 || request->bytes() < 0 ||
        request->bytes() > INT64_MAX / 2 - request->offset()) {
      return Invalid("The range is not valid.");
    }
    v1::GetObjectResponse piece;
    return store->Get(request->address(), request->offset(), request->bytes(),
                      [&](std::string_view next) {
                        for (size_t at = 0; at < next.size(); at += kStreamPieceBytes) {
                          piece.set_data(next.substr(at, kStreamPieceBytes));
                          if (!stream->Write(piece)) return absl::CancelledError();
                        }
                        return absl::OkStatus();
                      });
  });
}

grpc::Status StorageService::ListObjects(Context* context, const v1::ListObjectsRequest* request,
                                         grpc::ServerWriter<v1::ObjectInfo>* stream) {
  return Serve(*context, [&](const v1::Token& caller) -> absl::Status {
    const std::string& address = request->address();
    ASSIGN_OR_RETURN(ObjectStore * store, StoreFor(caller, address, Use::kRead));
    std::vector<ObjectStore::Object> objects;
    if (request->depth() == Depth::ALL) {
      ASSIGN_OR_RETURN(objects, store->Walk(address));
    } else if (request->depth() == Depth::NAMES) {
      ASSIGN_OR_RETURN(const std::vector<std::string> names, store->Names(address));
      for (const std::string& name : names) objects.emplace_back(name, 0, absl::UnixEpoch());
    } else {
      ASSIGN_OR_RETURN(objects.emplace_back(), store->Stat(address));
    }
    for (const ObjectStore::Object& object : objects) {
      if (AsUtf8(object.path) != object.path) continue;
      v1::ObjectInfo info;
      info.set_path(object.path);
      info.set_bytes(object.bytes);
      *info.mutable_modify_time() = ToProto(object.modified);
      if (!stream->Write(info)) return absl::CancelledError();
    }
    return absl::OkStatus();
  });
}

grpc::Status StorageService::DeleteObject(Context* context, const v1::DeleteObjectRequest* request,
                                          Empty* /*response*/) {
  return Serve(*context, [&](const v1::Token& caller) -> absl::Status {
    ASSIGN_OR_RETURN(ObjectStore * store, StoreFor(caller, request->address(), Use::kWrite));
    return store->Delete(request->address());
  });
}

}  // namespace ballast
