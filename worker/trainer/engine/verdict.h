// One judgement of one forward and backward pass over a batch, which every rank shares.
#pragma once

#include "worker/trainer/engine/passes.h"
#include "worker/trainer/policy/replay.h"

namespace ballast {

// Collective.
Verdict Judge(const Model& model, const Buckets& buckets, const Batch& batch, at::ScalarType type,
              const PassResult& mine, Collectives& ranks);

// Collective. The parameters that hold a value which is not finite in `type`.
std::vector<int> WeightsOutOfRange(const Model& model, const Buckets& buckets, at::ScalarType type,
                                   Collectives& ranks);

}  // namespace ballast
