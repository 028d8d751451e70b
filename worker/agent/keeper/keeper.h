// A keeper stands between the agent and one rank of a command. It ends the rank's whole tree,
// even when the agent has been killed, and it alone handles the script's output, messages and
// files, so that none of those can hold up the agent. It is the agent's program under another name.
#pragma once

#include "common/ipc/process.h"

namespace ballast {

inline constexpr char kKeeperName[] = "ballast-keeper";

// Follows the KeeperCommands on descriptor 3, and returns the exit status. `signals` must
// include SIGTERM and SIGCHLD.
int RunKeeper();

}  // namespace ballast
