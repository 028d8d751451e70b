#include "common/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "ballast/v1/rank.pb.h"
#include "common/line_channel.h"
#include "common/process.h"

namespace ballast {

int DefaultCpuSlots() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? std::max(2, CPU_COUNT(&cores)) : 2;
}

int64_t MachineMemoryBytes() {
  constexpr int64_t kSmallFile = 1 << 16;
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const std::string groups = ReadFile("/proc/self/cgroup", kSmallFile).value_or("");
  for (const std::string_view line : absl::StrSplit(groups, '\n')) {
    // "0::/path" under cgroup v2, "4:memory:/path" under v1.
    const std::vector<std::string> parts = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (parts.size() != 3 || (!parts[1].empty() && parts[1] != "memory")) continue;
    const char* name = parts[1].empty() ? "memory.max" : "memory.limit_in_bytes";
    Path folder = Path("/sys/fs/cgroup") / parts[1];
    for (const Path& level : Path(parts[2])) {
      folder /= level.relative_path();
      int64_t limit = 0;
      if (absl::SimpleAtoi(ReadFile(folder / name, kSmallFile).value_or(""), &limit)) {
        bytes = std::min(bytes, limit);
      }
    }
  }
  return bytes;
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
