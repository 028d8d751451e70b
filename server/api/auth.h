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

// A reader's token may be on a shared screen, so training data is for those who could read its
// files anyway.
inline constexpr Right kRightToRows = Right::kSubmit;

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

  // A link may carry a code, which works once and soon lapses, where a token must never go. It buys
  // a session: a secret that only the web page's data takes, until it lapses or its maker is
  // revoked.
  std::string MakeSignInCode(const v1::Token& maker, bool may_change);
  absl::StatusOr<std::string> OpenSession(std::string_view code);
  // As Check, but a session stands for its maker. `changes` needs one that may change jobs.
  absl::StatusOr<v1::Token> CheckForPage(std::string_view header, Right right,
                                         bool changes = false) const;

  // A browser saves a large file only from a plain link. This code stands for the maker, for that
  // one object, and soon lapses.
  std::string MakeDownloadCode(const v1::Token& maker, const std::string& address);
  // The maker and the address.
  absl::StatusOr<std::pair<v1::Token, std::string>> CheckDownloadCode(std::string_view code) const;

 private:
  struct Pass {
    v1::Token maker;
    bool may_change = false;
    std::string address = {};
    absl::Time expiry;
  };
  // By the hash of the secret.
  using Passes = std::map<std::string, Pass>;

  static std::string Issue(Passes& passes, const Pass& pass);

  Core& core_;
  mutable std::shared_mutex mutex_;
  std::map<std::string, v1::Token> by_hash_;
  Passes codes_;
  Passes sessions_;
  Passes downloads_;
};

// Hides env's values and notify's addresses from all but the job's user and admins.
void HideSecrets(const v1::Token& caller, v1::Job& job);

// These two are PERMISSION_DENIED, with the limit that is passed.
template <typename JobOrSweep>
absl::Status CheckOwner(const v1::Token& caller, const JobOrSweep& owned) {
  if (caller.role() == v1::Token::ADMIN || caller.user() == owned.user()) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrCat(owned.id(), " belongs to ", owned.user(),
                                                  ". Only they or an admin may change it."));
}
absl::Status CheckLimits(const v1::Token& caller, const v1::JobSpec& spec);

}  // namespace ballast
