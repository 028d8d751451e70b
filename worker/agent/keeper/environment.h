// What a rank of a command is given. Pure.
#pragma once

#include <map>
#include <string>

#include "ballast/v1/keeper.pb.h"
#include "ballast/v1/script.pb.h"
#include "common/files.h"

namespace ballast {

inline constexpr int kScriptProtocolVersion = 1;

using Environment = std::map<std::string, std::string>;

inline int RankOf(const v1::KeeperCommand::Start& start) {
  return start.task().first_rank() + start.local_rank();
}

// Where torch's @record writes the rank's exception.
Path ErrorFileOf(const v1::KeeperCommand::Start& start);

// The agent's variables less Ballast's own, then the job's, then torchrun's.
Environment EnvironmentOf(const v1::KeeperCommand::Start& start, Environment inherited,
                          const std::string& socket);

// The answer to `hello`, less `resume_state`.
v1::ScriptCommand::Start GreetingOf(const v1::KeeperCommand::Start& start);

}  // namespace ballast
