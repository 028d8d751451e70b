#include "server/api/transport.h"

#include "absl/strings/numbers.h"
#include "common/rpc/rpc.h"
#include "grpcpp/security/auth_metadata_processor.h"
#include "grpcpp/security/server_credentials.h"

namespace ballast {
namespace {

class TokenCheck final : public grpc::AuthMetadataProcessor {
 public:
  explicit TokenCheck(const Tokens& tokens) : tokens_(tokens) {}

  bool IsBlocking() const override { return false; }

  grpc::Status Process(const InputMetadata& metadata, grpc::AuthContext* /*context*/,
                       OutputMetadata* /*consumed*/, OutputMetadata* /*response*/) override {
    const auto path = metadata.find(":path");
    if (path != metadata.end() && path->second.starts_with("/grpc.health.v1.Health/"))
      return grpc::Status::OK;
    return ToGrpc(tokens_.Identify(AuthorizationIn(metadata)).status());
  }

 private:
  const Tokens& tokens_;
};

class NoReflection final : public grpc::ServerBuilderOption {
 public:
  void UpdateArguments(grpc::ChannelArguments* /*arguments*/) override {}
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* plugins) override {
    std::erase_if(*plugins,
                  [](const auto& plugin) { return plugin->name() == "proto_server_reflection"; });
  }
};

}  // namespace

std::string Address::With(int bound_port) const {
  return absl::StrCat(host.find(':') == std::string::npos ? host : "[" + host + "]", ":",
                      bound_port);
}

absl::StatusOr<Address> Transport::Parse(std::string_view flag, const std::string& text) const {
  const size_t colon = text.rfind(':');
  Address address{.host = HostOf(text)};
  if (colon == std::string::npos || address.host.empty() ||
      !absl::SimpleAtoi(text.substr(colon + 1), &address.port) || address.port < 0 ||
      address.port > 65535) {
    return Invalid(flag, " is \"", text, "\"; it must be HOST:PORT.");
  }
  if (address.host == "localhost") address.host = "127.0.0.1";
  if (IsLoopback(address.host) || tls() || insecure) return address;
  return Invalid(
      flag,
      " is not on loopback, and with no TLS tokens would cross the network in the clear. "
      "Give --tls-cert and --tls-key, or --insecure.");
}

absl::Status Listen(const Address& address, const Transport& transport, const Tokens& tokens,
                    grpc::ServerBuilder& builder, int* bound_port) {
  std::shared_ptr<grpc::ServerCredentials> credentials;
  if (transport.tls()) {
    grpc::SslServerCredentialsOptions options;
    auto& pair = options.pem_key_cert_pairs.emplace_back();
    ASSIGN_OR_RETURN(pair.cert_chain, ReadPemFile(transport.certificate));
    ASSIGN_OR_RETURN(pair.private_key, ReadPemFile(transport.key));
    credentials = grpc::SslServerCredentials(options);
  } else if (address.host == "127.0.0.1" || address.host == "::1") {
    // These look like insecure ones on the wire, but take a processor.
    credentials = grpc::experimental::LocalServerCredentials(LOCAL_TCP);
  }
  if (credentials) {
    credentials->SetAuthMetadataProcessor(std::make_shared<TokenCheck>(tokens));
  } else {
    // Our own services check tokens for themselves; reflection could not.
    credentials = grpc::InsecureServerCredentials();
    builder.SetOption(std::make_unique<NoReflection>());
  }
  builder
      // Otherwise two servers share a port in silence.
      .AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0)
      // A client that has vanished is dropped within a minute.
      .AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 30'000)
      .AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000)
      .AddChannelArgument(kPingTimeoutArgument, 20'000)
      .AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1)
      .AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5000)
      .SetMaxReceiveMessageSize(kMaxRequestBytes)
      .AddListeningPort(address.With(address.port), credentials, bound_port);
  return absl::OkStatus();
}

}  // namespace ballast
