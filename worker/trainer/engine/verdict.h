// One judgement of one forward and backward pass over a batch, which every rank shares.
#pragma once

#include <string>

#include "worker/trainer/engine/passes.h"

namespace ballast {

struct Verdict {
  enum class Kind : uint8_t {
    kFinite,
    // The forward pass was finite, so a lower scale may help.
    kBadGradient,
    kBadForward,
  };

  Kind kind = Kind::kFinite;
  // The mean over the batch's targets.
  double loss = 0;
  // Of the gradients as they lie in the shards, still scaled.
  double gradient_norm = 0;
  // The first tensor that was not finite, and on which rank.
  std::string where;
};

// Collective.
Verdict Judge(const Model& model, const Buckets& buckets, const Batch& batch, at::ScalarType type,
              const PassResult& mine, Collectives& ranks);

// Collective. The parameters that hold a value which is not finite in `type`.
std::vector<int> WeightsOutOfRange(const Model& model, const Buckets& buckets, at::ScalarType type,
                                   Collectives& ranks);

}  // namespace ballast
