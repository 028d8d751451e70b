// Computes on the CPU what an operator's kernels would have.
#pragma once

#include <array>

#include "tests/simulator/operators/call.h"

namespace ballast::simulator {

bool IsMatmul(const Call& call);
std::array<at::Tensor, 2> FactorsOf(const Call& call);

// Writes the call's results and the arguments that it changes, and returns what the CPU made.
c10::Stack ComputeValues(const Call& call);

}  // namespace ballast::simulator
