// Where this node's ranks listen.
#pragma once

#include <string>
#include <utility>

#include "absl/time/time.h"
#include "common/base/files.h"

namespace ballast {

// A listening socket on `port` of `address`, or on a free one, and that port.
absl::StatusOr<std::pair<Fd, int>> Listen(const std::string& address, int port = 0);

// A free port, and a socket that keeps it from all but a server with SO_REUSEADDR, as PyTorch's
// store is. That listens on every address, so the port is free on all of `address`'s family.
absl::StatusOr<std::pair<Fd, int>> ReservePort(const std::string& address);

// FAILED_PRECONDITION if the host answers that nothing listens there.
absl::StatusOr<Fd> Connect(const std::string& address, int port, absl::Duration patience);

// The name of the interface that has `address`; empty if none has.
std::string InterfaceOf(const std::string& address);

// This node's address on the route to `host`. Nothing is sent.
absl::StatusOr<std::string> AddressTowards(const std::string& host);

}  // namespace ballast
