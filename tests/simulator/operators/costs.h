// What an operator's kernels would touch and do on a card.
#pragma once

#include "tests/simulator/operators/call.h"
#include "tests/simulator/runtime/streams.h"

namespace ballast::simulator {

// From its first element to its last.
Use UseOf(const at::Tensor& tensor, bool writes);
std::vector<Use> UsesOf(const Call& call);
Cost CostOf(const Call& call, int launches);

}  // namespace ballast::simulator
