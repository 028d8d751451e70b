#pragma once

#include <memory>
#include <string>
#include <thread>

#include "server/core/core.h"

namespace httplib {
class Server;
}

namespace ballast {

// Serves /metrics and /healthz until it is destroyed.
class HttpServer {
 public:
  explicit HttpServer(Core& core);
  ~HttpServer();

  // Port 0 picks a free one. Returns the port.
  absl::StatusOr<int> Start(const std::string& host, int port);

 private:
  std::unique_ptr<httplib::Server> server_;
  std::thread thread_;
};

}  // namespace ballast
