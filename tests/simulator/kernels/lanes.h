// Runs a CUDA kernel's body on the host, with a fiber for each lane of a block.
#pragma once

#include <string>
#include <vector>

#include "tests/simulator/runtime/launches.h"

// Of the lane that is running.
extern uint3 threadIdx;
extern uint3 blockIdx;

void __syncthreads();
float __shfl_xor_sync(unsigned mask, float value, int apart);

namespace ballast::simulator {

struct KernelBody {
  std::string name;
  // Its __launch_bounds__.
  int most_lanes = 0;
  void (*lane)(void** arguments) = nullptr;
  // The same, compiled to report each load and store. It runs the last block, where it finds lanes
  // that race, and any use of the card's memory that is not among `uses`.
  void (*traced_lane)(void** arguments) = nullptr;
};

// `bytes` are what it moves, for the counts.
void RunKernel(const KernelBody& body, const Launch& launch, const std::vector<Use>& uses,
               double bytes);

}  // namespace ballast::simulator
