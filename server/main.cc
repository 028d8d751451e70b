// ballast-server: the queue, the recovery policy and the history.
#include <pwd.h>
#include <unistd.h>

#include "absl/strings/numbers.h"
#include "common/command_line.h"
#include "common/line_channel.h"
#include "common/log.h"
#include "common/process.h"
#include "common/rpc.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/server_builder.h"
#include "server/api/agent_service.h"
#include "server/api/auth.h"
#include "server/api/coordinator_service.h"
#include "server/web/http_server.h"

namespace ballast {
namespace {

struct Flags {
  std::string database;
  std::string storage;
  std::string listen = absl::StrCat("127.0.0.1:", kDefaultGrpcPort);
  std::string http = absl::StrCat("127.0.0.1:", kDefaultHttpPort);
  std::string token_file;
  int ready_fd = -1;
};

struct Address {
  // An IPv6 one keeps its brackets.
  std::string host;
  int port = 0;
};

absl::StatusOr<Address> ParseLoopback(std::string_view flag, const std::string& text) {
  const size_t colon = text.rfind(':');
  Address address{.host = text.substr(0, colon)};
  if (colon == std::string::npos || !absl::SimpleAtoi(text.substr(colon + 1), &address.port) ||
      address.port < 0 || address.port > 65535) {
    return Invalid(flag, " is \"", text, "\"; it must be HOST:PORT.");
  }
  if (address.host == "localhost") address.host = "127.0.0.1";
  if (address.host != "127.0.0.1" && address.host != "[::1]") {
    return Invalid(flag,
                   " must be on 127.0.0.1 or [::1]: the server has no TLS, and its token "
                   "must not cross a network in the clear.");
  }
  return address;
}

std::string UserName() {
  const passwd* entry = getpwuid(getuid());
  return entry != nullptr ? entry->pw_name : absl::StrCat(getuid());
}

absl::Status Serve(const Flags& flags, const Signals& signals) {
  ASSIGN_OR_RETURN(const Address listen, ParseLoopback("--listen", flags.listen));
  ASSIGN_OR_RETURN(const Address http, ParseLoopback("--http", flags.http));
  const Path database = std::filesystem::absolute(flags.database);
  ASSIGN_OR_RETURN(
      const std::unique_ptr<Core> core,
      Core::Open(database, std::filesystem::absolute(flags.storage).lexically_normal()));
  const Path token_file =
      flags.token_file.empty() ? database.parent_path() / "token" : Path(flags.token_file);
  ASSIGN_OR_RETURN(const std::string token, LoadOrCreateToken(token_file));

  HttpServer web(*core);
  ASSIGN_OR_RETURN(const int http_port,
                   web.Start(http.host == "[::1]" ? "::1" : http.host, http.port));

  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  CoordinatorService coordinator(*core, UserName());
  AgentService agents(*core);
  int grpc_port = 0;
  const std::unique_ptr<grpc::Server> server =
      grpc::ServerBuilder()
          // Otherwise two servers share a port in silence.
          .AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0)
          .SetMaxReceiveMessageSize(kMaxRequestBytes)
          .AddListeningPort(absl::StrCat(listen.host, ":", listen.port), TokenCredentials(token),
                            &grpc_port)
          .RegisterService(&coordinator)
          .RegisterService(&agents)
          .BuildAndStart();
  if (server == nullptr) {
    return absl::AlreadyExistsError(
        absl::StrCat("Cannot listen on ", flags.listen, ". Is it in use?"));
  }
  server->GetHealthCheckService()->SetServingStatus(v1::Coordinator::service_full_name(), true);

  v1::Server description;
  description.set_version(BALLAST_VERSION);
  description.set_grpc_address(absl::StrCat(listen.host, ":", grpc_port));
  description.set_http_address(absl::StrCat(http.host, ":", http_port));
  coordinator.Describe(description);
  Log("Serving gRPC on ", description.grpc_address(), " and metrics on http://",
      description.http_address(), "/metrics. The token is in ", token_file.native(), ".");
  if (flags.ready_fd >= 0) RETURN_IF_ERROR(LineChannel(Fd(flags.ready_fd)).Send(description));

  while (signals.Wait(absl::Hours(1)) == 0) {
  }
  // Streams never end by themselves, and all that was answered is durable.
  server->Shutdown(std::chrono::system_clock::now());
  return absl::OkStatus();
}

int Main(int argc, char** argv) {
  const Signals signals({SIGTERM, SIGINT});
  Flags flags;
  CLI::App app("Ballast's coordinator: the queue, the recovery policy and the history.");
  app.add_option("--database", flags.database, "The SQLite file, on a local disk")->required();
  app.add_option("--storage", flags.storage, "Where jobs' folders go; agents must see it")
      ->required();
  app.add_option("--listen", flags.listen, "HOST:PORT for gRPC")->capture_default_str();
  app.add_option("--http", flags.http, "HOST:PORT for /metrics")->capture_default_str();
  app.add_option("--token-file", flags.token_file,
                 "Made if missing. Default: `token` beside the database");
  app.add_option("--ready-fd", flags.ready_fd, "A socket to send the addresses on, once listening");
  return RunService(app, argc, argv, [&] { return Serve(flags, signals); });
}

}  // namespace
}  // namespace ballast

int main(int argc, char** argv) { return ballast::Guard(ballast::Main, argc, argv); }
