#include "common/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "ballast/v1/rank.pb.h"
#include "common/line_channel.h"
#include "common/process.h"

namespace ballast {

namespace {

constexpr int64_t kSmallFile = 1 << 16;

// The folders of this process's memory control group and those above it, outermost first.
// Under cgroup v2 a folder may lack the controller's files.
std::vector<Path> MemoryGroups() {
  std::vector<Path> folders;
  const std::string groups = ReadFile("/proc/self/cgroup", kSmallFile).value_or("");
  for (const std::string_view line : absl::StrSplit(groups, '\n')) {
    // "0::/path" under cgroup v2, "4:memory:/path" under v1.
    const std::vector<std::string> parts = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (parts.size() != 3 || (!parts[1].empty() && parts[1] != "memory")) continue;
    Path folder = Path("/sys/fs/cgroup") / parts[1];
    for (const Path& level : Path(parts[2])) folders.push_back(folder /= level.relative_path());
  }
  return folders;
}

}  // namespace

int DefaultCpuSlots() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? std::max(2, CPU_COUNT(&cores)) : 2;
}

int64_t MachineMemoryBytes() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const Path& folder : MemoryGroups()) {
    for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
      int64_t limit = 0;
      if (absl::SimpleAtoi(ReadFile(folder / name, kSmallFile).value_or(""), &limit)) {
        bytes = std::min(bytes, limit);
      }
    }
  }
  return bytes;
}

Path OomKillCounter() {
  // The root group of cgroup v2 has no counter of its own.
  Path innermost = "/proc/vmstat";
  for (const Path& folder : MemoryGroups()) {
    for (const char* name : {"memory.events", "memory.oom_control"}) {
      if (Exists(folder / name)) innermost = folder / name;
    }
  }
  return innermost;
}

int64_t CountOomKills(const Path& counter) {
  const std::string text = ReadFile(counter, kSmallFile).value_or("");
  int64_t kills = 0;
  for (std::string_view line : absl::StrSplit(text, '\n')) {
    if (absl::ConsumePrefix(&line, "oom_kill ") && absl::SimpleAtoi(line, &kills)) break;
  }
  return kills;
}

absl::StatusOr<std::vector<v1::Gpu>> FindGpus() {
  // The second is the driver's device under WSL.
  if (!Exists("/dev/nvidiactl") && !Exists("/dev/dxg")) return std::vector<v1::Gpu>();
  ASSIGN_OR_RETURN(auto ends, LineChannel::Pair());
  ASSIGN_OR_RETURN(const pid_t pid, Spawn({.arguments = {TrainerProgram(), "devices"},
                                           .descriptors = {{STDOUT_FILENO, ends.second.get()}}}));
  ends.second = Fd();
  v1::DeviceList list;
  const absl::Status received = ends.first.Receive(list).status();
  if (const int status = WaitFor(pid); status != 0) {
    return absl::InternalError(
        absl::StrCat("Cannot list the GPUs: ballast-trainer ", DescribeExit(status), "."));
  }
  RETURN_IF_ERROR(received);
  return std::vector<v1::Gpu>(list.gpus().begin(), list.gpus().end());
}

}  // namespace ballast
