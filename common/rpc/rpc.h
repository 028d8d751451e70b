// What the server, the agent and the CLI share about gRPC. The trainer links none of it.
#pragma once

#include <memory>
#include <string>

#include "common/base/files.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"

namespace ballast {

// Raised when the agent stream changes in a way that an older peer cannot follow.
inline constexpr int kAgentProtocolVersion = 3;
// gRPC bounds the answer to a keepalive ping by this, which is otherwise a minute.
inline constexpr char kPingTimeoutArgument[] = "grpc.http2.ping_timeout_ms";
inline constexpr int kMaxRequestBytes = 4 << 20;
inline constexpr int kDefaultGrpcPort = 7470;
inline constexpr int kDefaultHttpPort = 7471;

grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

// The HOST of HOST:PORT, without an IPv6 address's brackets.
std::string HostOf(std::string_view address);
bool IsLoopback(const std::string& host);

// How a client trusts its server. TLS is used with a CA file, and beyond loopback.
struct Trust {
  // PEM. Empty for the system's authorities.
  std::string ca_file;
  // No TLS, on any address.
  bool insecure = false;
};

// Reconnects within a second of the server's return, notices a server that has
// vanished, and ignores proxy settings.
absl::StatusOr<std::shared_ptr<grpc::Channel>> OpenChannel(const std::string& address,
                                                           const Trust& trust = {});
absl::StatusOr<std::string> ReadPemFile(const Path& path);
void AddToken(grpc::ClientContext& context, const std::string& token);
absl::StatusOr<std::string> ReadTokenFile(const Path& path);

// Each agent and each client holds a connection, and the usual soft limit is 1024.
void RaiseDescriptorLimit();

// `bytes` random bytes from the kernel, in hexadecimal.
std::string RandomHex(int bytes);

}  // namespace ballast
