// What a rank of a command is given. Pure.
#pragma once

#include <string>

#include "ballast/v1/keeper.pb.h"
#include "ballast/v1/script.pb.h"
#include "common/base/files.h"
#include "common/job/environment.h"

namespace ballast {

inline constexpr int kScriptProtocolVersion = 1;

inline int RankOf(const v1::KeeperCommand::Start& start) {
  return start.task().first_rank() + start.local_rank();
}

// Where torch's @record writes the rank's exception.
Path ErrorFileOf(const v1::KeeperCommand::Start& start);

// The submitter's if the task has it, and else the agent's.
Environment UsersEnvironment(const v1::Task& task, const Environment& agents);

// The user's variables less Ballast's own, then the job's, then torchrun's.
Environment EnvironmentOf(const v1::KeeperCommand::Start& start, const Environment& agents,
                          const std::string& socket);

// The answer to `hello`, less `resume_state`.
v1::ScriptCommand::Start GreetingOf(const v1::KeeperCommand::Start& start);

}  // namespace ballast
