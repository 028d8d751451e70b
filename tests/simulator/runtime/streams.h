// Work is done as soon as it is queued. But each stream and event has a vector clock, and each byte
// its last writer and its readers since, so a use that no wait orders is a fault on every run.
//
// What a thread learns by waiting holds for its whole process, since threads meet in ways that are
// not seen here. What it learns by polling holds for itself alone: NCCL's watchdog polls every
// collective, and would otherwise hide the waits that are missing. Any thread may call these.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <string>
#include <vector>

#include "tests/simulator/runtime/counts.h"

namespace ballast::simulator {

struct Use {
  const void* begin;
  size_t bytes;
  bool writes;
};

// By stream, how many pieces of its work are known to come first.
using Clock = std::vector<uint64_t>;

}  // namespace ballast::simulator

struct CUstream_st {
  int device;
  // Whether it takes turns with its device's default stream.
  bool blocking;
  int priority = 0;
  // Its place in clocks, from its first use on.
  int index = -1;
  ballast::simulator::Clock clock = {};
};

struct CUevent_st {
  bool timed;
  ballast::simulator::Clock clock = {};
  double recorded_seconds = 0;
};

namespace ballast::simulator {

// The current device's default stream for null.
CUstream_st& StreamOf(cudaStream_t stream);

// Checks the order of its uses, and counts it.
void Enqueue(cudaStream_t stream, const std::string& name, const std::vector<Use>& uses,
             const Cost& cost);
// The copy that was last queued on `stream`, to pinned memory. Its bytes arrive only once they have
// been waited for, so that a program which looks too early finds the old ones.
void CopyWhenAwaited(cudaStream_t stream, void* to, const void* from, size_t bytes);
// The calling thread is about to read or write pinned memory itself.
void UseOnHost(const std::string& name, const Use& use);

void Record(cudaEvent_t event, cudaStream_t stream);
void MakeWait(cudaStream_t stream, cudaEvent_t event);

// The host waits, or finds that it need not.
void Await(cudaStream_t stream);
void Await(cudaEvent_t event);
void AwaitDevice();
void Poll(cudaStream_t stream);
void Poll(cudaEvent_t event);

}  // namespace ballast::simulator
