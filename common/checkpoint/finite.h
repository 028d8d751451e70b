// Keeps NaN and infinity out of checkpoints. Shards are checked as they are written, which costs a
// step nothing.
#pragma once

#include <span>
#include <string_view>

#include "absl/status/status.h"

namespace ballast {

// ABORTED, naming the tensor, unless all its fp32 values are finite.
absl::Status CheckFinite(std::string_view name, std::span<const char> floats);
// Likewise for every fp32 tensor in a whole safetensors file that we have made.
absl::Status CheckShardIsFinite(std::span<const char> shard);

inline bool IsNotFinite(const absl::Status& status) { return absl::IsAborted(status); }

}  // namespace ballast
