// How a matrix is held in 4 bits. The codes and scales are bitsandbytes' NF4, of the matrix as
// [out, in]. They lie in groups, each with all that its values need, so ranks can share them out:
//
//   8,192 bytes   two codes in each, the first in the high half
//   256 bytes     a code for each block's scale
//   8 bytes       in fp32, what those codes' values are multiplied by, and what is then added
//
// Without double quantisation, the blocks' scales follow the codes in fp32.
#pragma once

#include <cstdint>

namespace ballast {

enum class Quantization : uint8_t { kNone, kNf4, kDoubleNf4 };

namespace nf4 {

inline constexpr int kLevels = 16;
inline constexpr int kScaleCodes = 256;
inline constexpr int kBlockValues = 64;
inline constexpr int kGroupBlocks = 256;
inline constexpr int kGroupValues = kGroupBlocks * kBlockValues;
inline constexpr int kCodeBytes = kGroupValues / 2;
inline constexpr int kDoubleGroupBytes = kCodeBytes + kGroupBlocks + 8;
inline constexpr int kSingleGroupBytes = kCodeBytes + (4 * kGroupBlocks);

constexpr int64_t GroupBytes(Quantization quantization) {
  return quantization == Quantization::kDoubleNf4 ? kDoubleGroupBytes : kSingleGroupBytes;
}

}  // namespace nf4
}  // namespace ballast
