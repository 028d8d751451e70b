// What this machine has to train with.
#pragma once

#include <cstdint>

#include "common/base/files.h"

namespace ballast {

// The cores that this process may use.
int UsableCores();
// Those, and at least 2.
int DefaultCpuSlots();

// Physical memory, or the lowest limit among this process's control groups.
int64_t MachineMemoryBytes();

// What could be taken of that now, counting the page cache as free.
int64_t AvailableMemoryBytes();
// What a process holds that no file backs; 0 once it is gone.
int64_t AnonymousBytes(int pid);

// The file in which the kernel counts its out-of-memory kills in this process's control group.
Path OomKillCounter();
// 0 if it cannot be read.
int64_t CountOomKills(const Path& counter);

// How much of a node's memory all snapshots may take together, for a job on GPUs or on CPUs.
int64_t DefaultSnapshotBytes(int64_t memory_bytes, bool on_gpus);

// What ranks may offload to, snapshots included, of a host with that much memory.
int64_t OffloadBytes(int64_t memory_bytes);

}  // namespace ballast
