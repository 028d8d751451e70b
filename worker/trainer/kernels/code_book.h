// The values that 8-bit moments can take, as fractions of their block's largest
// magnitude. Part of the checkpoint format.
#pragma once

#include <cstdint>
#include <vector>

namespace ballast {

// Smaller tensors keep fp32 moments: they cost nothing, and are the most sensitive.
inline constexpr int64_t kSmallestQuantized = 4096;

// 256 ascending values, 0 and 1 among them: from about -1 for the first moment,
// from 0 for the second. Each decade has twice the values of the one below.
std::vector<float> CodeBook(bool is_signed);

}  // namespace ballast
