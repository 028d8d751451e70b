#include "tests/simulator/planted/kernels.h"

namespace ballast::planted {
namespace {

__global__ void RunReverse(const Reverse job) {
  __shared__ float seen[kLanes];
  const unsigned lane = threadIdx.x;
  seen[lane] = job.values[lane];
  if (job.flaw != Flaw::kNoBarrier) __syncthreads();
  if (job.flaw == Flaw::kBarrierForSome && lane < 32) __syncthreads();
  job.values[lane + (job.flaw == Flaw::kPastTheEnd ? 1 : 0)] = seen[kLanes - 1 - lane];
}

}  // namespace

const void* ReverseKernel() { return reinterpret_cast<const void*>(RunReverse); }

}  // namespace ballast::planted
