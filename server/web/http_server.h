#pragma once

#include <memory>
#include <string>
#include <thread>

#include "server/api/transport.h"
#include "server/web/services.h"

namespace httplib {
class Server;
}

namespace ballast {

// Serves /healthz, /metrics and the web page until it is destroyed.
class HttpServer {
 public:
  explicit HttpServer(const Services& services);
  ~HttpServer();

  // Port 0 picks a free one. Returns the port.
  absl::StatusOr<int> Start(const Address& address, const Transport& transport);

 private:
  void AddRoutes(bool on_loopback);

  Services services_;
  std::unique_ptr<httplib::Server> server_;
  std::thread thread_;
};

}  // namespace ballast
