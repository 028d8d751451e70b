// The CPU twin of CUDA's memory statistics and memory fraction.
#pragma once

#include <cstdint>

#include "ballast/v1/rank.pb.h"

namespace ballast {

// From now on CPU tensors are counted, and one that would take the total past
// `limit_bytes` throws c10::OutOfMemoryError. 0 is no limit.
void CountCpuTensors(int64_t limit_bytes);
int64_t PeakCpuTensorBytes();
// The last allocation that the limit refused; all zero if there was none.
v1::RankFailure::Memory RefusedCpuAllocation();

}  // namespace ballast
