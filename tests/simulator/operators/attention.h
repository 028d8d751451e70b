// Flash and memory-efficient attention, which LibTorch has only for CUDA in this form.
#pragma once

#include "tests/simulator/operators/call.h"

namespace ballast::simulator {

bool IsAttention(const Call& call);
// Its tensors are on the host. Writes its results.
void Attend(const Call& call);
double AttentionFlops(const Call& call);

}  // namespace ballast::simulator
