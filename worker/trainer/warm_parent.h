#pragma once

namespace ballast {

// Forks a rank for each request from the agent, so that no rank waits for LibTorch to
// load. It must be called before any thread, tensor work or CUDA call. Returns true
// in each new rank, and false in the parent once the agent has hung up.
//
// A request is the rank's log, then the descriptors that it gets from 3 on. The answer is its pid.
bool ForkRanks();

}  // namespace ballast
