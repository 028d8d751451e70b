// What this machine has to train with.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "ballast/v1/records.pb.h"
#include "common/files.h"

namespace ballast {

// The cores that this process may use, and at least 2.
int DefaultCpuSlots();

// Physical memory, or the lowest limit among this process's control groups.
int64_t MachineMemoryBytes();

// The file in which the kernel counts its out-of-memory kills in this process's control group.
Path OomKillCounter();
// 0 if it cannot be read.
int64_t CountOomKills(const Path& counter);

// The GPUs that the trainer's build can use. Where there is a driver it asks
// the trainer, which takes seconds.
absl::StatusOr<std::vector<v1::Gpu>> FindGpus();

}  // namespace ballast
