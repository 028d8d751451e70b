// Moves the ranks' state to and from checkpoint folders.
#pragma once

#include <vector>

#include "worker/trainer/checkpoint/reader.h"
#include "worker/trainer/checkpoint/state_tensor.h"
#include "worker/trainer/sharding/collectives.h"

namespace ballast {

// Collective. Every rank writes and syncs its shard, then rank 0 publishes
// `manifest` with the shards' records, which is returned. All ranks get the same
// result, and a failed save leaves no folder.
absl::StatusOr<v1::Manifest> SaveCheckpoint(const Path& folder, v1::Manifest manifest,
                                            const std::vector<StateTensor>& state,
                                            Collectives& ranks);

absl::Status LoadState(const CheckpointReader& checkpoint, const std::vector<StateTensor>& state);

// Collective. Saves a sample of every kind of state in `folder`, reads it back
// and removes it.
absl::Status ProveSavable(const Path& folder, const std::vector<StateTensor>& state,
                          Collectives& ranks);

}  // namespace ballast
