// Where the server listens, and whether with TLS.
#pragma once

#include <string>

#include "grpcpp/server_builder.h"
#include "server/api/auth.h"

namespace ballast {

struct Address {
  std::string host;
  int port = 0;

  // HOST:PORT, with brackets around an IPv6 host.
  std::string With(int bound_port) const;
};

struct Transport {
  // PEM files; both or neither.
  std::string certificate;
  std::string key;
  bool insecure = false;

  bool tls() const { return !certificate.empty(); }
  // Refuses an address beyond loopback, unless there is TLS or `insecure`.
  absl::StatusOr<Address> Parse(std::string_view flag, const std::string& text) const;
};

// Adds the port and the limits on connections. Every call but a health check, reflection
// too, is refused before it reaches a service unless it bears a valid token.
absl::Status Listen(const Address& address, const Transport& transport, const Tokens& tokens,
                    grpc::ServerBuilder& builder, int* bound_port);

}  // namespace ballast
