// Where this node's ranks listen.
#pragma once

#include <string>
#include <utility>

#include "common/files.h"

namespace ballast {

// A listening socket on a free port of `address`, and that port.
absl::StatusOr<std::pair<Fd, int>> Listen(const std::string& address);

// This node's address on the route to `host`. Nothing is sent.
absl::StatusOr<std::string> AddressTowards(const std::string& host);

}  // namespace ballast
