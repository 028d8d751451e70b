#include "common/machine/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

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

int64_t DefaultSnapshotBytes(int64_t memory_bytes, bool on_gpus) {
  // CPU ranks plan on half of the memory. A GPU's keep their tensors elsewhere, and leave the host
  // to the system, to preparation and to the page cache.
  constexpr int64_t kLeastKept = int64_t{8} << 30;
  const int64_t quarter = memory_bytes / 4;
  return on_gpus ? std::max(quarter, memory_bytes - std::max(quarter, kLeastKept)) : quarter;
}

int64_t OffloadBytes(int64_t memory_bytes) {
  constexpr int64_t kLeastKept = int64_t{4} << 30;
  return std::max(memory_bytes / 2, memory_bytes - std::max(memory_bytes / 10, kLeastKept));
}

}  // namespace ballast
