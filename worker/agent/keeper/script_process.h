#pragma once

#include <sys/types.h>

#include <optional>

#include "absl/time/time.h"
#include "worker/agent/keeper/environment.h"

namespace ballast {

// A rank's command and all that it starts. This process becomes their subreaper, so it inherits
// every orphan, whatever its session, and has no other children.
class ScriptProcess {
 public:
  // `output` becomes its standard output and error.
  absl::Status Start(const v1::JobSpec& spec, const Path& workdir, const Environment& environment,
                     int output);
  pid_t pid() const { return pid_; }

  // Reaps those that have ended.
  void Reap();
  // The command's own, from waitpid, once it has been reaped.
  const std::optional<int>& status() const { return status_; }
  // Whether the command lives, and nobody has sent it SIGKILL.
  bool IsAlive() const;

  // These two are about the command's process group, which is what torchrun signals.
  void Terminate() const;
  bool GroupIsEmpty() const;

  // SIGKILL for this process's children. Theirs take their place, so call it until it is false,
  // which means that none is left.
  bool Kill();

 private:
  pid_t pid_ = 0;
  std::optional<int> status_;
};

}  // namespace ballast
