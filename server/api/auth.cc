#include "server/api/auth.h"

#include <openssl/crypto.h>

#include "common/rpc.h"
#include "grpcpp/security/auth_metadata_processor.h"

namespace ballast {
namespace {

class TokenCheck final : public grpc::AuthMetadataProcessor {
 public:
  explicit TokenCheck(std::string token) : expected_("Bearer " + std::move(token)) {}

  bool IsBlocking() const override { return false; }

  grpc::Status Process(const InputMetadata& metadata, grpc::AuthContext* /*context*/,
                       OutputMetadata* /*consumed*/, OutputMetadata* /*response*/) override {
    const auto path = metadata.find(":path");
    if (path != metadata.end() && path->second.starts_with("/grpc.health.v1.Health/")) {
      return grpc::Status::OK;
    }
    const auto given = metadata.find("authorization");
    if (given != metadata.end() && given->second.size() == expected_.size() &&
        CRYPTO_memcmp(given->second.data(), expected_.data(), expected_.size()) == 0) {
      return grpc::Status::OK;
    }
    return {grpc::StatusCode::UNAUTHENTICATED,
            "The token is missing or wrong. Send the content of the server's token file as "
            "`authorization: Bearer TOKEN`; the ballast command takes it from BALLAST_TOKEN."};
  }

 private:
  std::string expected_;
};

}  // namespace

absl::StatusOr<std::string> LoadOrCreateToken(const Path& path) {
  if (!Exists(path)) RETURN_IF_ERROR(PublishFile(path, RandomHex(32) + "\n", 0600));
  return ReadTokenFile(path);
}

std::shared_ptr<grpc::ServerCredentials> TokenCredentials(std::string token) {
  // Insecure credentials take no processor. Local ones do, and look the same on the wire.
  auto credentials = grpc::experimental::LocalServerCredentials(LOCAL_TCP);
  credentials->SetAuthMetadataProcessor(std::make_shared<TokenCheck>(std::move(token)));
  return credentials;
}

}  // namespace ballast
