// A fused kernel is written once, for both devices, as what a team does to one row. On a CPU the
// team is the lanes of one thread's vectors; on a GPU it is a block of kLanes threads.
//
//   team.Each(n, f)   calls f(i) for every i below n, in any order
//   team.Sum(n, f)    likewise, and gives every lane the sum of the results; it is a barrier
//   team.Max(n, f)    likewise, the largest
//   team.Sync()       a barrier alone
//   team.leads()      true in one lane
//   team.scratch      kScratchValues floats
//
// An i always goes to the same lane, so f(i) may read what an earlier f(i) wrote. Rows share
// nothing that they write, and sums have a fixed order, so every result is repeatable.
#pragma once

#include <variant>

#include "worker/trainer/kernels/fused/layer_rows.h"
#include "worker/trainer/kernels/fused/nf4_rows.h"
#include "worker/trainer/kernels/fused/update_rows.h"

namespace ballast::fused {

inline constexpr int kScratchValues = 2 * kBlockValues;

using Work = std::variant<RmsNorm, RmsNormBackward, Rotate, SwiGlu, SwiGluBackward, CrossEntropy,
                          BlockSquares, AdamW, Dequantize>;

// Queues rows 0 to `rows` on a CUDA stream, and returns a cudaError_t. Only the CUDA build has it.
int LaunchRows(const Work& work, int64_t rows, void* stream);

}  // namespace ballast::fused
