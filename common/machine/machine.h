// What this machine has to train with.
#pragma once

#include <cstdint>

#include "common/base/files.h"

namespace ballast {

// The cores that this process may use, and at least 2.
int DefaultCpuSlots();

// Physical memory, or the lowest limit among this process's control groups.
int64_t MachineMemoryBytes();

// The file in which the kernel counts its out-of-memory kills in this process's control group.
Path OomKillCounter();
// 0 if it cannot be read.
int64_t CountOomKills(const Path& counter);

// How much of a node's memory all snapshots may take together, for a job on GPUs or on CPUs.
int64_t DefaultSnapshotBytes(int64_t memory_bytes, bool on_gpus);

// What ranks may offload to, snapshots included, of a host with that much memory.
int64_t OffloadBytes(int64_t memory_bytes);

}  // namespace ballast
