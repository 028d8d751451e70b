#include "server/api/agent_service.h"

#include "common/log.h"
#include "common/rpc.h"

namespace ballast {

grpc::Status AgentService::Attach(
    grpc::ServerContext* context,
    grpc::ServerReaderWriter<v1::ServerMessage, v1::AgentMessage>* stream) {
  v1::AgentMessage message;
  if (!stream->Read(&message)) return grpc::Status::CANCELLED;
  const std::string node = message.hello().node().name();
  int64_t session = 0;
  absl::Status status = core_.Write([&](Cluster& cluster, absl::Time now) -> absl::Status {
    ASSIGN_OR_RETURN(session, cluster.Attach(message.hello(), now));
    return absl::OkStatus();
  });
  if (!status.ok()) return ToGrpc(status);
  Log("Node ", node, " connected.");

  std::thread writer([&] {
    Core::Feed feed{.node = node, .session = session};
    while (const std::optional<v1::ServerMessage> next = core_.NextMessage(feed)) {
      if (!stream->Write(*next)) break;
    }
    context->TryCancel();  // Ends the reading below.
  });
  while (status.ok() && stream->Read(&message)) {
    status = core_.Write([&](Cluster& cluster, absl::Time now) {
      return cluster.Receive(node, session, message, now);
    });
  }
  // If this fails, the reload that follows ends the session too.
  core_
      .Write([&](Cluster& cluster, absl::Time now) {
        cluster.Detach(node, session, now);
        return absl::OkStatus();
      })
      .IgnoreError();
  writer.join();
  Log("Node ", node, " disconnected.");
  return ToGrpc(status);
}

}  // namespace ballast
