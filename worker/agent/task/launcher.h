#pragma once

#include <sys/types.h>

#include <map>
#include <set>
#include <vector>

#include "common/base/files.h"
#include "common/ipc/process.h"
#include "common/job/environment.h"
#include "worker/agent/watch/process_tree.h"

namespace ballast {

// The agent's environment, as far as a job's processes may have it.
inline Environment JobEnvironment() { return WithoutBucketSecrets(OwnEnvironment()); }

// Likewise, with the submitter's settings for the hub before ours. They could send our token
// elsewhere, so they apply only where a command could read it anyway.
inline Environment HubEnvironment(const v1::Environment& submitters, bool allows_commands) {
  Environment environment = allows_commands ? FromProto(submitters) : Environment();
  environment.merge(JobEnvironment());
  return environment;
}

// Starts the agent's processes. Ranks are forked from a warm parent that has LibTorch
// loaded already. Each process is the agent's own child, leads a process group, and
// dies with the main thread, on which this must be used.
class Launcher {
 public:
  // Starts the native trainer's warm parent, which loads while the agent connects. Another
  // program's starts with its first rank.
  Launcher();
  ~Launcher();

  // Their output goes to `log`, and `descriptors` become theirs from 3 on. `name` is the
  // program's path unless it is given.
  absl::StatusOr<pid_t> Run(const Path& program, const Path& log,
                            const std::vector<int>& descriptors, const Environment& environment,
                            const char* name = nullptr);
  absl::StatusOr<pid_t> ForkRank(const Path& program, const Path& log,
                                 const std::vector<int>& descriptors);

  // This program again, as a keeper, with `descriptors` from 3 on.
  absl::StatusOr<pid_t> RunKeeper(const std::vector<int>& descriptors);

  // Ends a dead process's group, reaps it and returns waitpid's status.
  int Reap(pid_t pid);
  // Reaps what those processes left behind, and a warm parent that has died.
  void ReapOthers();
  // Kills the children that it did not start, which a dead keeper leaves. False if there are none.
  bool KillOthers();

 private:
  struct WarmParent {
    pid_t pid = 0;
    Fd socket;
  };

  absl::StatusOr<pid_t> Start(Command command, const std::vector<int>& descriptors);
  absl::Status Warm(const Path& program);
  void Cool(const Path& program);
  absl::StatusOr<pid_t> AskForRank(const Path& program, const std::vector<int>& descriptors);
  bool IsWarmParent(pid_t pid) const;

  std::map<Path, WarmParent> parents_;
  std::set<pid_t> launched_;
};

}  // namespace ballast
