#include "worker/agent/watch/process_tree.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "absl/strings/str_split.h"
#include "common/base/files.h"

namespace ballast {
namespace {

pid_t Ended(idtype_t kind, pid_t pid) {
  siginfo_t info{};
  return waitid(kind, pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0 ? info.si_pid : 0;
}

std::string ReadProc(pid_t pid, std::string_view name) {
  return ReadFile(absl::StrCat("/proc/", pid, "/", name), 1 << 16).value_or("");
}

}  // namespace

pid_t EndedChild() { return Ended(P_ALL, 0); }

bool HasEnded(pid_t child) { return Ended(P_PID, child) != 0; }

bool IsDying(pid_t child) {
  constexpr std::string_view kPending = "ShdPnd:";
  const std::string status = ReadProc(child, "status");
  const size_t at = status.find(kPending);
  if (HasEnded(child)) return true;
  if (at == std::string::npos) return false;
  const uint64_t pending = std::strtoull(status.c_str() + at + kPending.size(), nullptr, 16);
  return (pending & (uint64_t{1} << (SIGKILL - 1))) != 0;
}

std::vector<pid_t> ChildrenOf(pid_t pid) {
  std::vector<pid_t> children;
  std::error_code error;
  for (std::filesystem::directory_iterator thread(absl::StrCat("/proc/", pid, "/task"), error), end;
       thread != end; thread.increment(error)) {
    std::ifstream list(thread->path() / "children");
    for (pid_t child = 0; list >> child;) children.push_back(child);
  }
  return children;
}

TreeState LookAtDescendants() {
  constexpr size_t kUserTicks = 11;  // Counted from the state. The kernel's ticks follow.
  TreeState state;
  std::vector<pid_t> left = ChildrenOf(getpid());
  while (!left.empty()) {
    const pid_t pid = left.back();
    left.pop_back();
    for (const pid_t child : ChildrenOf(pid)) left.push_back(child);
    const std::string stat = ReadProc(pid, "stat");
    const std::vector<std::string> fields =
        absl::StrSplit(stat.substr(stat.rfind(')') + 1), ' ', absl::SkipEmpty());
    if (fields.size() <= kUserTicks + 1) continue;
    state.any_suspended = state.any_suspended || fields[0] == "T";
    state.cpu_ticks += std::stoll(fields[kUserTicks]) + std::stoll(fields[kUserTicks + 1]);
  }
  return state;
}

}  // namespace ballast
