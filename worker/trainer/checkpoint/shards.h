// Moves one rank's state to and from shards.
#pragma once

#include <vector>

#include "worker/trainer/checkpoint/reader.h"
#include "worker/trainer/checkpoint/state_tensor.h"

namespace ballast {

// A rank's state tensors in the order in which its shard holds them.
struct ShardContents {
  explicit ShardContents(std::vector<StateTensor> state);

  std::vector<TensorInfo> infos;
  std::vector<at::Tensor> tensors;
};

// Writes and syncs a new file, straight from the live tensors.
absl::StatusOr<v1::FileRecord> WriteShard(const Path& path, const ShardContents& contents);

absl::Status LoadState(const CheckpointReader& checkpoint, const std::vector<StateTensor>& state);

}  // namespace ballast
