#include "worker/agent/task/launcher.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include "common/base/log.h"
#include "common/ipc/descriptors.h"
#include "common/ipc/line_channel.h"
#include "common/ipc/process.h"
#include "worker/agent/keeper/keeper.h"

namespace ballast {
namespace {

// Loading LibTorch from a cold shared filesystem may take this long.
constexpr absl::Duration kWarmUpDeadline = absl::Minutes(2);

absl::StatusOr<File> OpenLog(const Path& log) {
  RETURN_IF_ERROR(MakeFolder(log.parent_path()));
  return File::Open(log, O_WRONLY | O_CREAT | O_APPEND);
}

}  // namespace

Launcher::Launcher() {
  // The warm parent orphans each rank on purpose, and this makes the orphan ours.
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  Warm(TrainerProgram()).IgnoreError();  // The first rank tries again, and reports it.
}

Launcher::~Launcher() {
  while (!parents_.empty()) Cool(Path(parents_.begin()->first));
}

absl::Status Launcher::Warm(const Path& program) {
  ASSIGN_OR_RETURN(const File nothing, File::Open("/dev/null", O_RDONLY));
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return Errno("socketpair");
  }
  Fd socket(ends[0]);
  const Fd theirs(ends[1]);
  const timeval limit = absl::ToTimeval(kWarmUpDeadline);
  setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  // Jobs share the node's cores, and a thread that spins while it waits takes them from the others.
  Environment environment = JobEnvironment();
  environment.try_emplace("OMP_WAIT_POLICY", "PASSIVE");
  ASSIGN_OR_RETURN(const pid_t pid,
                   Spawn({.arguments = {program, "ranks"},
                          .descriptors = {{STDIN_FILENO, nothing.fd()}, {kChannelFd, theirs.get()}},
                          .own_session = true,
                          .environment = EntriesOf(environment)}));
  parents_[program] = {.pid = pid, .socket = std::move(socket)};
  return absl::OkStatus();
}

void Launcher::Cool(const Path& program) {
  const pid_t pid = parents_.extract(program).mapped().pid;
  kill(-pid, SIGKILL);
  kill(pid, SIGKILL);  // It may not lead its group yet.
  WaitFor(pid);
}

bool Launcher::IsWarmParent(pid_t pid) const {
  return std::ranges::any_of(parents_, [&](const auto& each) { return each.second.pid == pid; });
}

absl::StatusOr<pid_t> Launcher::Run(const Path& program, const Path& log,
                                    const std::vector<int>& descriptors,
                                    const Environment& environment, const char* name) {
  ASSIGN_OR_RETURN(const File output, OpenLog(log));
  ASSIGN_OR_RETURN(const File nothing, File::Open("/dev/null", O_RDONLY));
  return Start({.arguments = {name == nullptr ? program.c_str() : name},
                .descriptors = {{STDIN_FILENO, nothing.fd()},
                                {STDOUT_FILENO, output.fd()},
                                {STDERR_FILENO, output.fd()}},
                .own_session = true,
                .program = program,
                .environment = EntriesOf(environment)},
               descriptors);
}

absl::StatusOr<pid_t> Launcher::RunKeeper(const std::vector<int>& descriptors) {
  return Start({.arguments = {kKeeperName},
                .own_session = true,
                .program = "/proc/self/exe",
                .environment = EntriesOf(JobEnvironment())},
               descriptors);
}

absl::StatusOr<pid_t> Launcher::Start(Command command, const std::vector<int>& descriptors) {
  for (int target = kChannelFd; const int fd : descriptors) command.descriptors[target++] = fd;
  ASSIGN_OR_RETURN(const pid_t pid, Spawn(command));
  launched_.insert(pid);
  return pid;
}

absl::StatusOr<pid_t> Launcher::ForkRank(const Path& program, const Path& log,
                                         const std::vector<int>& descriptors) {
  ASSIGN_OR_RETURN(const File output, OpenLog(log));
  std::vector<int> handed = {output.fd()};
  handed.insert(handed.end(), descriptors.begin(), descriptors.end());
  const absl::StatusOr<pid_t> pid = AskForRank(program, handed);
  // The parent may have died since we last looked.
  return pid.ok() ? pid : AskForRank(program, handed);
}

absl::StatusOr<pid_t> Launcher::AskForRank(const Path& program,
                                           const std::vector<int>& descriptors) {
  if (!parents_.contains(program)) RETURN_IF_ERROR(Warm(program));
  const int socket = parents_.at(program).socket.get();
  pid_t pid = 0;
  if (SendDescriptors(socket, descriptors).ok() &&
      TEMP_FAILURE_RETRY(recv(socket, &pid, sizeof pid, 0)) == sizeof pid) {
    launched_.insert(pid);
    return pid;
  }
  Cool(program);
  return absl::UnavailableError(
      absl::StrCat(program.native(), " did not answer. The agent's log may say why."));
}

int Launcher::Reap(pid_t pid) {
  // While it is unreaped its number cannot be reused, so this hits only its own children.
  kill(-pid, SIGKILL);
  launched_.erase(pid);
  return WaitFor(pid);
}

void Launcher::ReapOthers() {
  for (pid_t pid = EndedChild(); pid != 0 && !launched_.contains(pid); pid = EndedChild()) {
    const int status = WaitFor(pid);
    const auto parent =
        std::ranges::find_if(parents_, [&](const auto& each) { return each.second.pid == pid; });
    if (parent == parents_.end()) continue;
    const Path program = parents_.extract(parent).key();
    Log("The ranks' warm parent ", DescribeExit(status), ".");
    // One that fails by itself would only fail again.
    if (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) Warm(program).IgnoreError();
  }
}

bool Launcher::KillOthers() {
  bool any = false;
  for (const pid_t pid : ChildrenOf(getpid())) {
    if (IsWarmParent(pid) || launched_.contains(pid)) continue;
    kill(pid, SIGKILL);
    any = true;
  }
  return any;
}

}  // namespace ballast
