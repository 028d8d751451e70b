// Starting Ballast's programs, and waiting for them and for signals.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/base/files.h"

namespace ballast {

struct Command {
  // The first is the program's path. No shell is involved.
  std::vector<std::string> arguments;
  // From the child's descriptor to ours. Of the rest it inherits only 0, 1 and 2.
  std::map<int, int> descriptors = {};
  // Leaves the terminal and leads a new process group.
  bool own_session = false;
  // What it gets when the calling *thread* ends; 0 to outlive it.
  int parent_death_signal = SIGKILL;
  // Where given, the path to run, and the first argument is only its name.
  Path program = {};
  // As NAME=VALUE, in place of ours.
  std::optional<std::vector<std::string>> environment = {};
  // Runs in the child, so it may not allocate.
  std::function<void()> before_exec = {};
};

// The child starts with no signal blocked. If the program cannot be run, the
// child says so on its standard error and exits with 127.
absl::StatusOr<pid_t> Spawn(const Command& command);
// Closes that descriptor and all above it. It may be called between fork and exec.
void CloseFrom(int first);
// Returns waitpid's status.
int WaitFor(pid_t pid);
// "exited with status 3", "was killed by SIGKILL".
std::string DescribeExit(int exit_code, int signal);
std::string DescribeExit(int wait_status);

// A program that is installed beside this one.
Path SiblingProgram(std::string_view name);
// $BALLAST_TRAINER, by which the CUDA build is chosen, else the sibling.
Path TrainerProgram();
// The same trainer, under Python.
Path TransformersProgram();

// Receives signals as data. Make it before any thread, so that all block them.
class Signals {
 public:
  Signals(std::initializer_list<int> numbers);

  // Readable while a signal is pending.
  int fd() const { return fd_.get(); }
  // The next signal, or 0 if none comes in time.
  int Wait(absl::Duration timeout) const;

 private:
  Fd fd_;
};

}  // namespace ballast
