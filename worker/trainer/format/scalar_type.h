// Between the files' types and LibTorch's.
#pragma once

#include <algorithm>
#include <array>

#include "worker/trainer/base/torch.h"
#include "worker/trainer/format/safetensors.h"

namespace ballast {

// Indexed by DType.
inline constexpr std::array kScalarTypes = {at::kFloat, at::kHalf, at::kBFloat16, at::kByte};

inline at::ScalarType ToScalarType(DType type) {
  return kScalarTypes.at(static_cast<size_t>(type));
}

inline DType ToDType(at::ScalarType type) {
  return static_cast<DType>(std::ranges::find(kScalarTypes, type) - kScalarTypes.begin());
}

// Tensors move between files and devices in pieces of at most this many elements.
inline constexpr int64_t kChunkElements = 1 << 18;

}  // namespace ballast
