#pragma once

#include <memory>
#include <string>

#include "common/files.h"
#include "grpcpp/security/server_credentials.h"

namespace ballast {

// Reads the token, first making one that only this user can read if there is none.
absl::StatusOr<std::string> LoadOrCreateToken(const Path& path);

// Plain connections on loopback. Every call but a health check, reflection too,
// is refused before it reaches a service unless it bears `token`.
std::shared_ptr<grpc::ServerCredentials> TokenCredentials(std::string token);

}  // namespace ballast
