// CoordinatorService: nodes, backups and tokens.
#include <fcntl.h>
#include <unistd.h>

#include "absl/cleanup/cleanup.h"
#include "server/api/coordinator_service.h"
#include "server/api/pages.h"
#include "server/store/database.h"

namespace ballast {

absl::Status CoordinatorService::ChangeNode(const std::string& name, v1::Node* node,
                                            const std::function<absl::Status(Cluster&)>& change) {
  core_.NoteClientCall();
  return core_.Write([&](Cluster& cluster, absl::Time /*now*/) {
    RETURN_IF_ERROR(change(cluster));
    *node = cluster.Nodes(std::distance(cluster.nodes().begin(), cluster.nodes().find(name)), 1)
                .front();
    return absl::OkStatus();
  });
}

grpc::Status CoordinatorService::DrainNode(Context* context, const v1::DrainNodeRequest* request,
                                           v1::Node* response) {
  return Serve(*context, Right::kAdminister, [&](const v1::Token& caller) -> absl::Status {
    return ChangeNode(request->name(), response,
                      [&](Cluster& cluster) { return cluster.Drain(*request, caller.user()); });
  });
}

grpc::Status CoordinatorService::UndrainNode(Context* context,
                                             const v1::UndrainNodeRequest* request,
                                             v1::Node* response) {
  return Serve(*context, Right::kAdminister, [&](const v1::Token&) -> absl::Status {
    return ChangeNode(request->name(), response,
                      [&](Cluster& cluster) { return cluster.Undrain(request->name()); });
  });
}

grpc::Status CoordinatorService::ForgetNode(Context* context, const v1::ForgetNodeRequest* request,
                                            google::protobuf::Empty* /*response*/) {
  return Serve(*context, Right::kAdminister, [&](const v1::Token&) -> absl::Status {
    core_.NoteClientCall();
    return core_.Write(
        [&](Cluster& cluster, absl::Time /*now*/) { return cluster.ForgetNode(request->name()); });
  });
}

grpc::Status CoordinatorService::Backup(Context* context, const v1::BackupRequest* /*request*/,
                                        grpc::ServerWriter<v1::BackupResponse>* stream) {
  return Serve(*context, Right::kAdminister, [&](const v1::Token&) -> absl::Status {
    constexpr int64_t kPieceBytes = 1 << 20;
    core_.NoteClientCall();
    absl::StatusOr<File> copy;
    {
      // Once it is open it needs no name, so nothing is left behind and the next need not wait for
      // a slow client.
      const std::scoped_lock lock(backing_up_);
      const Path path = core_.database().native() + ".copying";
      unlink(path.c_str());
      const absl::Cleanup remove = [&] { unlink(path.c_str()); };
      RETURN_IF_ERROR(BackUp(core_.database(), path));
      copy = File::Open(path, O_RDONLY);
    }
    RETURN_IF_ERROR(copy.status());
    v1::BackupResponse piece;
    for (int64_t offset = 0; offset < copy->size(); offset += kPieceBytes) {
      ASSIGN_OR_RETURN(*piece.mutable_data(), copy->ReadUpTo(offset, kPieceBytes));
      if (!stream->Write(piece)) return absl::CancelledError();
    }
    return absl::OkStatus();
  });
}

grpc::Status CoordinatorService::CreateToken(Context* context,
                                             const v1::CreateTokenRequest* request,
                                             v1::CreateTokenResponse* response) {
  return Serve(*context, Right::kAdminister, [&](const v1::Token&) -> absl::Status {
    ASSIGN_OR_RETURN(*response, tokens_.Create(request->token()));
    return absl::OkStatus();
  });
}

grpc::Status CoordinatorService::ListTokens(Context* context, const v1::ListTokensRequest* request,
                                            v1::ListTokensResponse* response) {
  return Serve(*context, Right::kAdminister, [&](const v1::Token&) -> absl::Status {
    return core_.Read([&](Store& store) {
      return FillPage(
          *request, *response, [&](int64_t key, int limit) { return store.ListTokens(key, limit); },
          [&](const StoredToken& stored) {
            *response->add_tokens() = stored.token;
            return stored.sequence;
          });
    });
  });
}

grpc::Status CoordinatorService::RevokeToken(Context* context,
                                             const v1::RevokeTokenRequest* request,
                                             v1::Token* response) {
  return Serve(*context, Right::kAdminister, [&](const v1::Token&) -> absl::Status {
    ASSIGN_OR_RETURN(*response, tokens_.Revoke(request->id()));
    return absl::OkStatus();
  });
}

}  // namespace ballast
