#pragma once

#include "ballast/v1/agent.grpc.pb.h"
#include "server/api/auth.h"

namespace ballast {

// Agents' streams. They are served by callbacks, so a thousand nodes need no thousand threads.
class AgentService final : public v1::AgentLink::CallbackService {
 public:
  AgentService(Core& core, const Tokens& tokens) : core_(core), tokens_(tokens) {}

  grpc::ServerBidiReactor<v1::AgentMessage, v1::ServerMessage>* Attach(
      grpc::CallbackServerContext* context) override;

 private:
  Core& core_;
  const Tokens& tokens_;
};

}  // namespace ballast
