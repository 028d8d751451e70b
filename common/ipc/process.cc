#include "common/ipc/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "absl/strings/str_split.h"

namespace ballast {
namespace {

std::vector<char*> Pointers(const std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (const std::string& word : words) pointers.push_back(const_cast<char*>(word.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

void CloseFrom(int first) {
  // close_range, which glibc 2.28 and kernels before 5.9 lack.
  constexpr int kCloseRange = 436;
  if (syscall(kCloseRange, first, ~0U, 0) == 0) return;
  for (int fd = first, limit = getdtablesize(); fd < limit; ++fd) close(fd);
}

absl::StatusOr<pid_t> Spawn(const Command& command) {
  // Everything is allocated before the fork: another thread may hold malloc's lock.
  const std::vector<char*> arguments = Pointers(command.arguments);
  std::vector<char*> environment;
  if (command.environment) environment = Pointers(*command.environment);
  const char* program = command.program.empty() ? arguments.front() : command.program.c_str();
  // Sources are moved out of the way first, since one may be another's target.
  const int first_unused =
      std::max(3, command.descriptors.empty() ? 0 : command.descriptors.rbegin()->first + 1);
  std::vector<std::pair<int, Fd>> moves;
  for (const auto& [target, source] : command.descriptors) {
    moves.emplace_back(target, Fd(fcntl(source, F_DUPFD_CLOEXEC, first_unused)));
    if (!moves.back().second.valid()) return Errno("dup");
  }

  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return Errno("fork");
  if (pid > 0) return pid;

  if (command.own_session) setsid();
  if (command.parent_death_signal != 0) {
    prctl(PR_SET_PDEATHSIG, command.parent_death_signal);
    if (getppid() != parent) _exit(127);  // It died before we asked to be told.
  }
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  for (const auto& [target, source] : moves) dup2(source.get(), target);
  // What we were handed ourselves, a caller's pipe for one, must not stay open in a daemon.
  CloseFrom(first_unused);
  if (command.before_exec) command.before_exec();
  execve(program, arguments.data(), command.environment ? environment.data() : environ);
  for (const char* part :
       {"Cannot run ", program, ": ", static_cast<const char*>(std::strerror(errno)), "\n"}) {
    std::ignore = write(STDERR_FILENO, part, std::strlen(part));
  }
  _exit(127);
}

int WaitFor(pid_t pid) {
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
  return status;
}

std::string DescribeExit(int exit_code, int signal) {
  if (signal == 0) return absl::StrCat("exited with status ", exit_code);
  // By their numbers on Linux.
  const std::vector<std::string_view> names = absl::StrSplit(
      "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP "
      "TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH POLL PWR SYS",
      ' ');
  return signal > 0 && signal <= std::ssize(names)
             ? absl::StrCat("was killed by SIG", names[signal - 1])
             : absl::StrCat("was killed by signal ", signal);
}

std::string DescribeExit(int wait_status) {
  return DescribeExit(WEXITSTATUS(wait_status),
                      WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0);
}

Path SiblingProgram(std::string_view name) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / name;
}

Path TrainerProgram() {
  const char* chosen = std::getenv("BALLAST_TRAINER");
  return chosen != nullptr ? Path(chosen) : SiblingProgram("ballast-trainer");
}

Path TransformersProgram() { return TrainerProgram().parent_path() / "ballast-transformers"; }

Signals::Signals(std::initializer_list<int> numbers) {
  sigset_t set;
  sigemptyset(&set);
  for (const int number : numbers) sigaddset(&set, number);
  pthread_sigmask(SIG_BLOCK, &set, nullptr);
  fd_ = Fd(signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK));
}

int Signals::Wait(absl::Duration timeout) const {
  pollfd wanted{.fd = fd(), .events = POLLIN, .revents = 0};
  const timespec limit = absl::ToTimespec(timeout);
  ppoll(&wanted, 1, &limit, nullptr);
  signalfd_siginfo info{};
  return read(fd(), &info, sizeof info) == sizeof info ? static_cast<int>(info.ssi_signo) : 0;
}

}  // namespace ballast
