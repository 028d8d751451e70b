#pragma once

#include "worker/trainer/checkpoint/state_tensor.h"
#include "worker/trainer/format/safetensors.h"
#include "worker/trainer/sharding/collectives.h"

namespace ballast {

// Collective. Loads the state where no node has all the shards: a rank reads only those that
// ReaderOfShard gives it, and sends the others their pieces. At the same rank count nothing moves.
absl::Status LoadScatteredState(const Path& folder, int shards,
                                const std::vector<StateTensor>& state, Collectives& ranks);

}  // namespace ballast
