// The values that codes stand for, as fractions of their block's largest magnitude. Those of 8-bit
// moments are part of the checkpoint format.
#pragma once

#include <cstdint>
#include <vector>

namespace ballast {

// Smaller tensors keep fp32 moments: they cost nothing, and are the most sensitive.
inline constexpr int64_t kSmallestQuantized = 4096;

// 256 ascending values, 0 and 1 among them: from about -1 for the first moment,
// from 0 for the second. Each decade has twice the values of the one below.
std::vector<float> CodeBook(bool is_signed);

// Of a 4-bit weight, ascending: quantiles of the normal distribution, from the QLoRA paper.
std::vector<float> Nf4Levels();
// Of its block's scale: the signed book, rounded at each step as bitsandbytes' is.
std::vector<float> Nf4ScaleBook();

}  // namespace ballast
