#pragma once

#include <cstdint>

namespace ballast::planted {

inline constexpr int kLanes = 64;

enum class Flaw : uint8_t { kNone, kNoBarrier, kBarrierForSome, kPastTheEnd };

// Reverses kLanes values through shared memory.
struct Reverse {
  float* values;
  Flaw flaw;
};

// For cudaLaunchKernel.
const void* ReverseKernel();

}  // namespace ballast::planted
