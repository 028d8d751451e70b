// ballast-server: the queue, the recovery policy and the history.
#include <pwd.h>
#include <unistd.h>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "common/base/log.h"
#include "common/base/units.h"
#include "common/ipc/line_channel.h"
#include "common/ipc/process.h"
#include "common/rpc/command_line.h"
#include "common/rpc/rpc.h"
#include "common/storage/job_folder.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/server_builder.h"
#include "server/api/agent_service.h"
#include "server/api/auth.h"
#include "server/api/coordinator_service.h"
#include "server/api/storage_service.h"
#include "server/web/http_server.h"

namespace ballast {
namespace {

struct Flags {
  std::string database;
  std::string storage;
  std::string listen = absl::StrCat("127.0.0.1:", kDefaultGrpcPort);
  std::string http = absl::StrCat("127.0.0.1:", kDefaultHttpPort);
  std::string token_file;
  Transport transport;
  std::string node_timeout = FormatSpan(ClusterOptions().node_timeout);
  int max_queued_jobs = ClusterOptions().max_queued_jobs;
  std::string cache_size = kDefaultCacheSize;
  std::string max_upload_size = "1TiB";
  std::string upload_expiry = "24h";
  int ready_fd = -1;
  ReportOptions reporting;
};

std::string UserName() {
  const passwd* entry = getpwuid(getuid());
  return entry != nullptr ? entry->pw_name : absl::StrCat(getuid());
}

absl::StatusOr<Path> StorageOf(std::string_view flag) {
  if (!absl::StrContains(flag, "://")) {
    return (std::filesystem::absolute(flag) / "").lexically_normal().parent_path();
  }
  const std::string_view address = absl::StripSuffix(flag, "/");
  if (IsS3(address) && IsPlainPath(address.substr(kS3Scheme.size()))) return address;
  return Invalid("--storage is \"", flag, "\"; it must be a folder or s3://BUCKET/PREFIX.");
}

absl::StatusOr<ClusterOptions> OptionsOf(const Flags& flags) {
  const absl::StatusOr<absl::Duration> timeout = ParseSpan(flags.node_timeout);
  RETURN_IF_ERROR(Within("--node-timeout", timeout.status()));
  if (*timeout < absl::Seconds(3))
    return Invalid("--node-timeout must be at least 3s: agents speak once a second.");
  const absl::StatusOr<int64_t> cache_bytes = ParseBytes(flags.cache_size);
  RETURN_IF_ERROR(Within("--cache-size", cache_bytes.status()));
  const absl::StatusOr<int64_t> upload_bytes = ParseBytes(flags.max_upload_size);
  RETURN_IF_ERROR(Within("--max-upload-size", upload_bytes.status()));
  const absl::StatusOr<absl::Duration> expiry = ParseSpan(flags.upload_expiry);
  RETURN_IF_ERROR(Within("--upload-expiry", expiry.status()));
  ASSIGN_OR_RETURN(const Path storage, StorageOf(flags.storage));
  return ClusterOptions{.storage = {.folder = storage, .cache_bytes = *cache_bytes},
                        .node_timeout = *timeout,
                        .max_queued_jobs = flags.max_queued_jobs,
                        .uploads = {.most_bytes = *upload_bytes, .expiry = *expiry}};
}

absl::Status Serve(const Flags& flags, const Signals& signals) {
  ASSIGN_OR_RETURN(const Address listen, flags.transport.Parse("--listen", flags.listen));
  ASSIGN_OR_RETURN(const Address http, flags.transport.Parse("--http", flags.http));
  ASSIGN_OR_RETURN(const ClusterOptions options, OptionsOf(flags));
  RaiseDescriptorLimit();
  const Path database = std::filesystem::absolute(flags.database);
  ASSIGN_OR_RETURN(std::unique_ptr<Core> core, Core::Open(database, options));
  const Path token_file =
      flags.token_file.empty() ? database.parent_path() / "token" : Path(flags.token_file);
  ASSIGN_OR_RETURN(const std::string token, LoadOrCreateToken(token_file));
  Tokens tokens(*core);
  // Agents' streams use the tokens from the core's thread, until that has ended.
  const absl::Cleanup end_core = [&] { core.reset(); };
  RETURN_IF_ERROR(tokens.Load(token, UserName()));

  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  int grpc_port = 0;
  RETURN_IF_ERROR(Listen(listen, flags.transport, tokens, builder, &grpc_port));
  ReportOptions reporting = flags.reporting;
  reporting.tensorboard_folder = reporting.tensorboard_folder.empty()
                                     ? database.parent_path() / "tensorboard"
                                     : std::filesystem::absolute(reporting.tensorboard_folder);
  CoordinatorService coordinator(*core, tokens, reporting);
  StorageService storage(*core, tokens);
  HttpServer web({.core = *core, .tokens = tokens, .coordinator = coordinator, .storage = storage});
  ASSIGN_OR_RETURN(const int http_port, web.Start(http, flags.transport));
  const Reporter reporter(*core, reporting);
  AgentService agents(*core, tokens);
  builder.RegisterService(&storage);
  const std::unique_ptr<grpc::Server> server =
      builder.RegisterService(&coordinator).RegisterService(&agents).BuildAndStart();
  if (server == nullptr) {
    return absl::AlreadyExistsError(
        absl::StrCat("Cannot listen on ", flags.listen, ". Is it in use?"));
  }
  server->GetHealthCheckService()->SetServingStatus(v1::Coordinator::service_full_name(), true);

  v1::Server description;
  description.set_version(BALLAST_VERSION);
  description.set_grpc_address(listen.With(grpc_port));
  description.set_http_address(http.With(http_port));
  description.set_tls(flags.transport.tls());
  coordinator.Describe(description);
  Log("Serving gRPC on ", description.grpc_address(), ", and the web page and /metrics on ",
      description.tls() ? "https://" : "http://", description.http_address(),
      ". An admin's token is in ", token_file.native(), ".");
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
  app.add_option("--storage", flags.storage,
                 "Where jobs' folders go: a folder, or s3://BUCKET/PREFIX")
      ->required();
  app.add_option("--listen", flags.listen, "HOST:PORT for gRPC")->capture_default_str();
  app.add_option("--http", flags.http, "HOST:PORT for the web page and /metrics")
      ->capture_default_str();
  app.add_option("--token-file", flags.token_file,
                 "An admin's token, made if missing. Default: `token` beside the database");
  CLI::Option* certificate =
      app.add_option("--tls-cert", flags.transport.certificate, "PEM, for both addresses");
  app.add_option("--tls-key", flags.transport.key, "PEM")->needs(certificate);
  certificate->needs("--tls-key");
  app.add_flag("--insecure", flags.transport.insecure, "Listen beyond loopback with no TLS")
      ->excludes(certificate);
  app.add_option("--node-timeout", flags.node_timeout, "A node that is silent this long is lost")
      ->capture_default_str();
  app.add_option("--max-queued-jobs", flags.max_queued_jobs, "Of unfinished jobs; more are refused")
      ->check(CLI::PositiveNumber)
      ->capture_default_str();
  app.add_option("--cache-size", flags.cache_size, "Prepared data that is kept for later jobs")
      ->capture_default_str();
  app.add_option("--max-upload-size", flags.max_upload_size, "Of one model, data set or file")
      ->capture_default_str();
  app.add_option("--upload-expiry", flags.upload_expiry,
                 "How long uploads that no job needs are kept")
      ->capture_default_str();
  app.add_option("--notify-host", flags.reporting.notify_hosts,
                 "HOST or HOST:PORT that jobs' webhooks may be on; repeatable")
      ->envname("BALLAST_NOTIFY_HOSTS")
      ->delimiter(',');
  app.add_option("--tensorboard-folder", flags.reporting.tensorboard_folder,
                 "For jobs that report to it. Default: `tensorboard` beside the database");
  app.add_flag("--submitters-trackers", flags.reporting.trusts_submitters,
               "Let a submitter's MLFLOW_ and WANDB_ variables go before this server's");
  app.add_option("--ready-fd", flags.ready_fd, "A socket to send the addresses on, once listening");
  return RunService(app, argc, argv, [&] { return Serve(flags, signals); });
}

}  // namespace
}  // namespace ballast

int main(int argc, char** argv) { return ballast::Guard(ballast::Main, argc, argv); }
