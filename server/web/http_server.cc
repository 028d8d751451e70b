#include "server/web/http_server.h"

#define CPPHTTPLIB_OPENSSL_SUPPORT
#include <httplib.h>

#include "common/remote/file_tree.h"
#include "common/rpc/rpc.h"
#include "server/web/changes.h"
#include "server/web/json_api.h"

namespace ballast {
namespace {

using httplib::Request;
using httplib::Response;

constexpr size_t kMaxOpenBodyBytes = 1 << 16;

void Respond(const absl::StatusOr<Answer>& answer, Response& response) {
  if (answer.ok()) {
    response.set_content(answer->body, answer->type);
    return;
  }
  static const std::map<absl::StatusCode, int> kStatuses = {
      {absl::StatusCode::kInvalidArgument, 400},  {absl::StatusCode::kUnauthenticated, 401},
      {absl::StatusCode::kPermissionDenied, 403}, {absl::StatusCode::kNotFound, 404},
      {absl::StatusCode::kAlreadyExists, 409},    {absl::StatusCode::kFailedPrecondition, 409},
      {absl::StatusCode::kResourceExhausted, 429}};
  const auto known = kStatuses.find(answer.status().code());
  response.status = known == kStatuses.end() ? 503 : known->second;
  if (response.status == 401) response.set_header("WWW-Authenticate", "Bearer");
  response.set_content(std::string(answer.status().message()), "text/plain; charset=utf-8");
}

absl::StatusOr<Answer> StaticFile(const std::string& name) {
  static const std::map<std::string, std::string_view> kFiles = {
#include "static_files.inc"
  };
  static const std::map<Path, const char*> kTypes = {{".html", "text/html; charset=utf-8"},
                                                     {".css", "text/css"},
                                                     {".js", "text/javascript"},
                                                     {".svg", "image/svg+xml"}};
  const auto file = kFiles.find(name);
  if (file == kFiles.end()) return absl::NotFoundError("There is no such page.");
  return Answer{.body = std::string(file->second), .type = kTypes.at(Path(name).extension())};
}

// The file streams through, in ranges if the browser resumes.
absl::Status BeginDownload(const Services& services, const std::string& code, Response& response) {
  ASSIGN_OR_RETURN(const auto granted, services.tokens.CheckDownloadCode(code));
  const Path address = granted.second;
  ASSIGN_OR_RETURN(ObjectStore * store, services.storage.StoreToRead(granted.first, address));
  ASSIGN_OR_RETURN(const ObjectStore::Object file, store->Stat(address));
  response.set_header("Content-Disposition", "attachment; filename*=UTF-8''" +
                                                 httplib::encode_uri_component(address.filename()));
  response.set_content_provider(
      file.bytes, "application/octet-stream",
      [&core = services.core, store, address](size_t offset, size_t left, httplib::DataSink& sink) {
        core.NoteClientCall();
        // A server that is stopping notices between two pieces.
        const int64_t bytes = std::min(static_cast<int64_t>(left), kTreeChunkBytes);
        return store
            ->Get(address, static_cast<int64_t>(offset), bytes,
                  [&](std::string_view next) {
                    return sink.write(next.data(), next.size()) ? absl::OkStatus()
                                                                : absl::CancelledError();
                  })
            .ok();
      });
  return absl::OkStatus();
}

}  // namespace

HttpServer::HttpServer(const Services& services) : services_(services) {}

HttpServer::~HttpServer() {
  if (!thread_.joinable()) return;
  server_->stop();
  thread_.join();
}

void HttpServer::AddRoutes(bool on_loopback) {
  const auto may_read = [this](const Request& request) {
    return services_.tokens.Check(request.get_header_value("Authorization"), Right::kRead).status();
  };
  server_->Get("/healthz", [](const Request&, Response& response) {
    response.set_content("ok\n", "text/plain");
  });
  server_->Get("/metrics", [=, this](const Request& request, Response& response) {
    const auto answer = [&]() -> absl::StatusOr<Answer> {
      if (!on_loopback) RETURN_IF_ERROR(may_read(request));
      ASSIGN_OR_RETURN(std::string page, services_.core.RenderMetrics());
      return Answer{.body = std::move(page), .type = "text/plain; version=0.0.4; charset=utf-8"};
    };
    Respond(answer(), response);
  });
  server_->Post("/api/session", [this](const Request& request, Response& response) {
    const absl::StatusOr<std::string> secret = services_.tokens.OpenSession(request.body);
    Respond(secret.ok() ? absl::StatusOr<Answer>(Answer{.body = *secret, .type = "text/plain"})
                        : secret.status(),
            response);
  });
  // No cookie is involved, so another site cannot make these calls for the user.
  const auto changer = [this](const Request& request) {
    return services_.tokens.CheckForPage(request.get_header_value("Authorization"), Right::kSubmit,
                                         /*changes=*/true);
  };
  // A body is held in memory, so a stranger's must be small.
  server_->set_pre_routing_handler([=](const Request& request, Response& response) {
    const bool is_small = !request.has_header("Transfer-Encoding") &&
                          request.get_header_value_u64("Content-Length") <= kMaxOpenBodyBytes;
    const absl::Status allowed = is_small ? absl::OkStatus() : changer(request).status();
    if (allowed.ok()) return httplib::Server::HandlerResponse::Unhandled;
    Respond(allowed, response);
    return httplib::Server::HandlerResponse::Handled;
  });
  server_->Post("/api/(.{1,300})", [=, this](const Request& request, Response& response) {
    const absl::StatusOr<v1::Token> caller = changer(request);
    Respond(caller.ok() ? AnswerChange(services_, *caller, request.matches[1].str(), request.body)
                        : caller.status(),
            response);
  });
  server_->Get("/download/(.{1,100})", [this](const Request& request, Response& response) {
    const absl::Status begun = BeginDownload(services_, request.matches[1].str(), response);
    if (!begun.ok()) Respond(begun, response);
  });
  server_->Get("/api/(.{1,300})", [this](const Request& request, Response& response) {
    const Right right = request.path.ends_with("/rows") ? kRightToRows : Right::kRead;
    const absl::Status allowed =
        services_.tokens.CheckForPage(request.get_header_value("Authorization"), right).status();
    Respond(allowed.ok() ? AnswerApi(services_.core, request.matches[1].str(),
                                     {request.params.begin(), request.params.end()})
                         : allowed,
            response);
  });
  static const std::map<std::string, std::string_view> kGzippedLibraries = {
#include "libraries.inc"
  };
  for (const auto& [name, bytes] : kGzippedLibraries) {
    server_->Get("/" + name, [&bytes](const Request&, Response& response) {
      response.headers.erase("Cache-Control");
      response.set_header("Cache-Control", "max-age=86400");
      response.set_header("Content-Encoding", "gzip");
      response.set_content(bytes.data(), bytes.size(), "text/javascript");
    });
  }
  server_->Get("/([^/]{0,100})", [](const Request& request, Response& response) {
    Respond(StaticFile(request.path == "/" ? "index.html" : request.matches[1].str()), response);
  });
  // For work on the page, with no rebuild.
  if (const char* folder = std::getenv("BALLAST_WEB_FOLDER")) server_->set_mount_point("/", folder);
}

absl::StatusOr<int> HttpServer::Start(const Address& address, const Transport& transport) {
  if (transport.tls()) {
    server_ =
        std::make_unique<httplib::SSLServer>(transport.certificate.c_str(), transport.key.c_str());
  } else {
    server_ = std::make_unique<httplib::Server>();
  }
  if (!server_->is_valid()) {
    return Invalid("--tls-cert and --tls-key must be a certificate and its own key, both in PEM.");
  }
  // The default also sets SO_REUSEPORT, with which two servers share a port in silence.
  server_->set_socket_options([](socket_t socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  });
  // An open connection holds a thread, and each browser keeps several.
  server_->new_task_queue = [] { return new httplib::ThreadPool(4, 256); };
  server_->set_payload_max_length(kTreeChunkBytes);
  server_->set_keep_alive_timeout(1);  // Stopping waits for idle connections.
  server_->set_tcp_nodelay(true);
  server_->set_default_headers(
      // Plotly adds style sheets and images of its own.
      {{"Content-Security-Policy",
        "default-src 'self'; style-src-elem 'self' 'unsafe-inline'; img-src 'self' data:; "
        "frame-ancestors 'none'"},
       {"X-Content-Type-Options", "nosniff"},
       {"Cache-Control", "no-store"}});
  AddRoutes(IsLoopback(address.host));

  int bound = address.port;
  if (address.port == 0) {
    bound = server_->bind_to_any_port(address.host);
  } else if (!server_->bind_to_port(address.host, address.port)) {
    bound = -1;
  }
  if (bound < 0) {
    return absl::AlreadyExistsError(
        absl::StrCat("Cannot serve HTTP on ", address.With(address.port), ". Is it in use?"));
  }
  thread_ = std::thread([this] { server_->listen_after_bind(); });
  server_->wait_until_ready();
  return bound;
}

}  // namespace ballast
