#include "server/web/http_server.h"

#include <httplib.h>

namespace ballast {

HttpServer::HttpServer(Core& core) : server_(std::make_unique<httplib::Server>()) {
  // The default also sets SO_REUSEPORT, with which two servers share a port in silence.
  server_->set_socket_options([](socket_t socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  });
  server_->set_payload_max_length(1 << 16);
  server_->set_keep_alive_timeout(1);  // Stopping waits for idle connections.
  server_->Get("/healthz", [](const httplib::Request&, httplib::Response& response) {
    response.set_content("ok\n", "text/plain");
  });
  server_->Get("/metrics", [&core](const httplib::Request&, httplib::Response& response) {
    const absl::StatusOr<std::string> page = core.RenderMetrics();
    if (page.ok()) {
      response.set_content(*page, "text/plain; version=0.0.4; charset=utf-8");
    } else {
      response.status = httplib::ServiceUnavailable_503;
      response.set_content(std::string(page.status().message()), "text/plain");
    }
  });
}

HttpServer::~HttpServer() {
  if (!thread_.joinable()) return;
  server_->stop();
  thread_.join();
}

absl::StatusOr<int> HttpServer::Start(const std::string& host, int port) {
  int bound = port;
  if (port == 0) {
    bound = server_->bind_to_any_port(host);
  } else if (!server_->bind_to_port(host, port)) {
    bound = -1;
  }
  if (bound < 0) {
    return absl::AlreadyExistsError(
        absl::StrCat("Cannot serve HTTP on port ", port, " of ", host, ". Is it in use?"));
  }
  thread_ = std::thread([this] { server_->listen_after_bind(); });
  server_->wait_until_ready();
  return bound;
}

}  // namespace ballast
