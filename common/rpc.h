// What the server, the agent and the CLI share about gRPC. The trainer links none of it.
#pragma once

#include <memory>
#include <string>

#include "common/files.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"

namespace ballast {

// Raised when the agent stream changes in a way that an older peer cannot follow.
inline constexpr int kAgentProtocolVersion = 1;
inline constexpr int kMaxRequestBytes = 4 << 20;
inline constexpr int kDefaultGrpcPort = 7470;
inline constexpr int kDefaultHttpPort = 7471;

grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

// Reconnects within a second of the server's return, and ignores proxy settings.
std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address);
void AddToken(grpc::ClientContext& context, const std::string& token);
absl::StatusOr<std::string> ReadTokenFile(const Path& path);

// `bytes` random bytes from the kernel, in hexadecimal.
std::string RandomHex(int bytes);

}  // namespace ballast
