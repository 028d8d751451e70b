// What the kernels and the estimate of their memory must agree on.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

namespace ballast {

// By the value of training.kernels. Ranks turn `auto` into `libtorch` if a GPU fails the
// self-check.
constexpr bool UsesFusedKernels(std::string_view choice) { return choice != "libtorch"; }

// The elements that share a scale in 8-bit moments, and the unit of sharding.
inline constexpr int64_t kBlock = 256;

constexpr bool FlashTakes(bool in_16_bits, int64_t head_size) {
  return in_16_bits && head_size % 8 == 0 && head_size <= 128;
}

// LibTorch's softmax widens the logits of so many tokens at a time.
inline constexpr int64_t kSoftmaxChunk = 256;

// And its dequantisation takes so many groups, since each value needs 9 bytes on the way.
constexpr int64_t DequantizedRun(bool on_cpu) { return on_cpu ? 8 : 256; }

// The head holds the logits of so many tokens at a time. Each chunk reads the head's weights and,
// if it is `trained`, adds to their gradient. A GPU hides both behind the arithmetic from about
// 2,000 tokens on, and the first alone from 500.
constexpr int64_t HeadChunk(bool on_cpu, int64_t vocabulary, bool trained) {
  const int64_t most_logits = trained ? 320 << 20 : 80 << 20;
  return on_cpu ? 256 : std::clamp<int64_t>(most_logits / vocabulary / 256 * 256, 256, 4096);
}

// A block that is recomputed or evaluated runs its MLP on at most so many tokens at a time, for
// each row of the micro-batch.
inline constexpr int64_t kMlpChunk = 4096;

}  // namespace ballast
