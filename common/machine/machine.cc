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

// The number after `key` at the start of a line.
std::optional<int64_t> NumberIn(const Path& file, std::string_view key = "") {
  const std::string text = ReadFile(file, kSmallFile).value_or("");
  for (std::string_view line : absl::StrSplit(text, '\n')) {
    int64_t number = 0;
    if (absl::ConsumePrefix(&line, key) &&
        absl::SimpleAtoi(absl::StripSuffix(line, "kB"), &number)) {
      return line.ends_with("kB") ? number << 10 : number;
    }
  }
  return std::nullopt;
}

std::optional<int64_t> LimitOf(const Path& group) {
  const std::optional<int64_t> limit = NumberIn(group / "memory.max");
  return limit ? limit : NumberIn(group / "memory.limit_in_bytes");
}

}  // namespace

int UsableCores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

int DefaultCpuSlots() { return std::max(2, UsableCores()); }

int64_t MachineMemoryBytes() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const Path& group : MemoryGroups()) bytes = std::min(bytes, LimitOf(group).value_or(bytes));
  return bytes;
}

int64_t AvailableMemoryBytes() {
  int64_t bytes = NumberIn("/proc/meminfo", "MemAvailable:").value_or(0);
  for (const Path& group : MemoryGroups()) {
    const bool is_v2 = Exists(group / "memory.current");
    int64_t used =
        NumberIn(group / (is_v2 ? "memory.current" : "memory.usage_in_bytes")).value_or(0);
    for (const char* cache : {"active_file ", "inactive_file "}) {
      used -=
          NumberIn(group / "memory.stat", absl::StrCat(is_v2 ? "" : "total_", cache)).value_or(0);
    }
    if (const auto limit = LimitOf(group))
      bytes = std::min(bytes, *limit - std::max<int64_t>(0, used));
  }
  return std::max<int64_t>(0, bytes);
}

int64_t AnonymousBytes(int pid) {
  return NumberIn(absl::StrCat("/proc/", pid, "/status"), "RssAnon:").value_or(0);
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

int64_t CountOomKills(const Path& counter) { return NumberIn(counter, "oom_kill ").value_or(0); }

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
