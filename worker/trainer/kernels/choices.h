// What the kernels and the estimate of their memory must agree on.
#pragma once

#include <cstdint>
#include <string_view>

namespace ballast {

// By the value of training.kernels. A GPU's default waits until they have passed on one.
constexpr bool UsesFusedKernels(std::string_view choice, bool on_cpu) {
  return choice == "fused" || (choice != "libtorch" && on_cpu);
}

// The head holds the logits of so many tokens at a time.
constexpr int64_t HeadChunk(bool on_cpu) { return on_cpu ? 256 : 4096; }

}  // namespace ballast
