#pragma once

#include "client/cli/client.h"

namespace ballast {

// The server's HTTP address, as this machine reaches it.
absl::StatusOr<std::string> SiteOf(Client& client);

// To a view of the web page, such as "jobs/ID". It signs in too, unless it may end up in a log
// that others read and could use it from: the output is no terminal, and the server is not local.
absl::StatusOr<std::string> LinkTo(Client& client, const std::string& view);

}  // namespace ballast
