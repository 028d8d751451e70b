#pragma once

#include "ballast/v1/agent.grpc.pb.h"
#include "server/core/core.h"

namespace ballast {

// Carries agents' streams to and from the core.
class AgentService final : public v1::AgentLink::Service {
 public:
  explicit AgentService(Core& core) : core_(core) {}

  grpc::Status Attach(
      grpc::ServerContext* context,
      grpc::ServerReaderWriter<v1::ServerMessage, v1::AgentMessage>* stream) override;

 private:
  Core& core_;
};

}  // namespace ballast
