// Who is calling, and what they may do. Roles prevent mistakes: whoever may submit a
// job can read files, and where commands are allowed run code, as the agents' user.
#pragma once

#include <map>
#include <shared_mutex>
#include <string>

#include "grpcpp/support/string_ref.h"
#include "server/core/core.h"

namespace ballast {

enum class Right : uint8_t { kRead, kSubmit, kAdminister, kConnectNode };

// Reads the token, first making one that only this user can read if there is none.
absl::StatusOr<std::string> LoadOrCreateToken(const Path& path);

// Empty if there is none.
std::string_view AuthorizationIn(const std::multimap<grpc::string_ref, grpc::string_ref>& metadata);

// The tokens that are valid. Only hashes of their secrets are kept. Thread-safe.
class Tokens {
 public:
  explicit Tokens(Core& core) : core_(core) {}

  // `first_secret` is an admin's, that of `first_user`, for as long as this server runs.
  absl::Status Load(const std::string& first_secret, const std::string& first_user);

  // `header` is the value of `authorization`. UNAUTHENTICATED if it is wrong or revoked.
  absl::StatusOr<v1::Token> Identify(std::string_view header) const;
  // PERMISSION_DENIED if the token's role lacks the right.
  absl::StatusOr<v1::Token> Check(std::string_view header, Right right) const;

  absl::StatusOr<v1::CreateTokenResponse> Create(const v1::Token& wanted);
  absl::StatusOr<v1::Token> Revoke(const std::string& id);

 private:
  Core& core_;
  mutable std::shared_mutex mutex_;
  std::map<std::string, v1::Token> by_hash_;
};

// Hides env's values from all but the job's user and admins.
void HideSecrets(const v1::Token& caller, v1::Job& job);

// These two are PERMISSION_DENIED, with the limit that is passed.
absl::Status CheckOwner(const v1::Token& caller, const v1::Job& job);
absl::Status CheckLimits(const v1::Token& caller, const v1::JobSpec& spec);

}  // namespace ballast
