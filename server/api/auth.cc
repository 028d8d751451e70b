#include "server/api/auth.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/base/units.h"
#include "common/job/command_job.h"
#include "common/job/spec.h"
#include "common/remote/file_tree.h"
#include "common/rpc/rpc.h"

namespace ballast {
namespace {

using v1::Token;

constexpr size_t kMaxUserBytes = 64;
constexpr absl::Duration kCodeLife = absl::Minutes(10);

// Secrets are long and random, so a fast hash is safe, and so is looking it up in a map.
std::string HashOf(std::string_view secret) { return Sha256Of(secret); }

bool Has(Token::Role role, Right right) {
  if (role == Token::ADMIN) return true;
  if (role == Token::AGENT) return right == Right::kConnectNode;
  return right == Right::kRead || (right == Right::kSubmit && role == Token::SUBMITTER);
}

std::string NameOf(Token::Role role) { return absl::AsciiStrToLower(Token::Role_Name(role)); }

absl::Status CheckWanted(const Token& wanted) {
  if (wanted.user().empty() || wanted.user().size() > kMaxUserBytes ||
      std::ranges::any_of(wanted.user(), absl::ascii_iscntrl)) {
    return Invalid("A token's user must have from 1 to ", kMaxUserBytes,
                   " bytes, and no control characters.");
  }
  if (wanted.role() == Token::ROLE_UNSPECIFIED || !Token::Role_IsValid(wanted.role())) {
    return Invalid("A token's role must be reader, submitter, admin or agent.");
  }
  if ((wanted.has_max_priority() || wanted.has_max_slots()) &&
      !Has(wanted.role(), Right::kSubmit)) {
    return Invalid("The role ", NameOf(wanted.role()), " submits no jobs, so it takes no limits.");
  }
  return wanted.has_max_slots() && wanted.max_slots() < 1 ? Invalid("max_slots must be at least 1.")
                                                          : absl::OkStatus();
}

absl::Status CheckRight(const Token& token, Right right) {
  if (Has(token.role(), right)) return absl::OkStatus();
  constexpr std::array kNeeded = {Token::READER, Token::SUBMITTER, Token::ADMIN, Token::AGENT};
  return absl::PermissionDeniedError(
      absl::StrCat("This needs the role ", NameOf(kNeeded.at(static_cast<size_t>(right))),
                   ", and the token has the role ", NameOf(token.role()), "."));
}

}  // namespace

absl::StatusOr<std::string> LoadOrCreateToken(const Path& path) {
  if (!Exists(path)) RETURN_IF_ERROR(PublishFile(path, RandomHex(32) + "\n", 0600));
  return ReadTokenFile(path);
}

absl::Status Tokens::Load(const std::string& first_secret, const std::string& first_user) {
  const std::scoped_lock lock(mutex_);
  Token& first = by_hash_[HashOf(first_secret)];
  first.set_user(first_user);
  first.set_role(Token::ADMIN);
  return core_.Read([&](Store& store) {
    for (const StoredToken& stored : store.ListTokens()) {
      if (!stored.token.has_revoke_time()) by_hash_.emplace(stored.hash, stored.token);
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<Token> Tokens::Identify(std::string_view header) const {
  constexpr std::string_view kScheme = "Bearer ";
  if (absl::StartsWithIgnoreCase(header, kScheme)) {
    const std::string hash = HashOf(header.substr(kScheme.size()));
    const std::shared_lock lock(mutex_);
    if (const auto found = by_hash_.find(hash); found != by_hash_.end()) return found->second;
  }
  return absl::UnauthenticatedError(
      "The token is missing, wrong or revoked. Send it as `authorization: Bearer TOKEN`; the "
      "ballast command takes it from BALLAST_TOKEN.");
}

absl::StatusOr<Token> Tokens::Check(std::string_view header, Right right) const {
  ASSIGN_OR_RETURN(Token token, Identify(header));
  RETURN_IF_ERROR(CheckRight(token, right));
  return token;
}

std::string_view AuthorizationIn(
    const std::multimap<grpc::string_ref, grpc::string_ref>& metadata) {
  const auto header = metadata.find("authorization");
  return header == metadata.end() ? ""
                                  : std::string_view(header->second.data(), header->second.size());
}

absl::StatusOr<v1::CreateTokenResponse> Tokens::Create(const Token& wanted) {
  RETURN_IF_ERROR(CheckWanted(wanted));
  v1::CreateTokenResponse made;
  made.set_secret(RandomHex(32));
  Token& token = *made.mutable_token() = wanted;
  token.set_id("token-" + RandomHex(6));
  token.clear_revoke_time();
  if (token.role() == Token::SUBMITTER && !token.has_max_priority()) token.set_max_priority(0);
  const std::string hash = HashOf(made.secret());
  RETURN_IF_ERROR(core_.Write([&](Cluster& cluster, absl::Time now) {
    *token.mutable_create_time() = ToProto(now);
    cluster.store().PutToken({.hash = hash, .token = token});
    return absl::OkStatus();
  }));
  const std::scoped_lock lock(mutex_);
  by_hash_[hash] = token;
  return made;
}

absl::StatusOr<Token> Tokens::Revoke(const std::string& id) {
  StoredToken revoked;
  RETURN_IF_ERROR(core_.Write([&](Cluster& cluster, absl::Time now) {
    for (const StoredToken& stored : cluster.store().ListTokens()) {
      if (stored.token.id() != id) continue;
      revoked = stored;
      if (!stored.token.has_revoke_time()) *revoked.token.mutable_revoke_time() = ToProto(now);
      cluster.store().PutToken(revoked);
      return absl::OkStatus();
    }
    // The id is not repeated, since a secret may have been typed in its place.
    return absl::NotFoundError("There is no token with that id. `ballast token list` lists them.");
  }));
  const std::scoped_lock lock(mutex_);
  by_hash_.erase(revoked.hash);
  for (Passes* passes : {&codes_, &sessions_, &downloads_})
    std::erase_if(*passes, [&](const auto& each) { return each.second.maker.id() == id; });
  return revoked.token;
}

std::string Tokens::Issue(Passes& passes, const Pass& pass) {
  constexpr size_t kMost = 10'000;
  if (passes.size() >= kMost)
    passes.erase(
        std::ranges::min_element(passes, {}, [](const auto& each) { return each.second.expiry; }));
  std::string secret = RandomHex(16);
  passes[HashOf(secret)] = pass;
  return secret;
}

std::string Tokens::MakeSignInCode(const Token& maker, bool may_change) {
  const std::scoped_lock lock(mutex_);
  return Issue(codes_,
               {.maker = maker, .may_change = may_change, .expiry = SteadyNow() + kCodeLife});
}

absl::StatusOr<std::string> Tokens::OpenSession(std::string_view code) {
  const std::scoped_lock lock(mutex_);
  const auto used = codes_.extract(HashOf(code));
  if (used.empty() || used.mapped().expiry < SteadyNow()) {
    return absl::UnauthenticatedError(
        "That link has been used, or is too old. `ballast page` prints a new one.");
  }
  used.mapped().expiry = SteadyNow() + absl::Hours(12);
  return Issue(sessions_, used.mapped());
}

absl::StatusOr<Token> Tokens::CheckForPage(std::string_view header, Right right,
                                           bool changes) const {
  {
    const std::shared_lock lock(mutex_);
    const auto session = sessions_.find(HashOf(absl::StripPrefix(header, "Bearer ")));
    if (session != sessions_.end() && SteadyNow() < session->second.expiry) {
      RETURN_IF_ERROR(CheckRight(session->second.maker, right));
      if (!changes || session->second.may_change) return session->second.maker;
      return absl::PermissionDeniedError(
          "The link that signed this tab in is only for reading. Open one from `ballast page`, or "
          "sign in with a token.");
    }
  }
  return Check(header, right);
}

std::string Tokens::MakeDownloadCode(const Token& maker, const std::string& address) {
  const std::scoped_lock lock(mutex_);
  return Issue(downloads_, {.maker = maker, .address = address, .expiry = SteadyNow() + kCodeLife});
}

absl::StatusOr<std::pair<Token, std::string>> Tokens::CheckDownloadCode(
    std::string_view code) const {
  const std::shared_lock lock(mutex_);
  const auto found = downloads_.find(HashOf(code));
  if (found == downloads_.end() || found->second.expiry < SteadyNow())
    return absl::NotFoundError("That link is too old. Download the file from its job's page.");
  return std::pair(found->second.maker, found->second.address);
}

void HideSecrets(const Token& caller, v1::Job& job) {
  // A reader's token may be on a shared screen, whatever its name.
  if (Has(caller.role(), Right::kSubmit) && CheckOwner(caller, job).ok()) return;
  ballast::HideSecrets(*job.mutable_spec());
}

absl::Status CheckLimits(const Token& caller, const v1::JobSpec& spec) {
  if (caller.has_max_priority() && spec.priority() > caller.max_priority()) {
    return absl::PermissionDeniedError(absl::StrCat("priority is ", spec.priority(),
                                                    ", and the token allows at most ",
                                                    caller.max_priority(), "."));
  }
  if (caller.has_max_slots() && MinRanks(spec) > caller.max_slots()) {
    return absl::PermissionDeniedError(
        absl::StrCat("resources.ranks needs ", Count(MinRanks(spec), "slot"),
                     ", and the token allows at most ", caller.max_slots(), "."));
  }
  return absl::OkStatus();
}

}  // namespace ballast
