// The token files that ballast-prepare writes (docs/data.md).
#pragma once

#include <cstdint>

namespace ballast {

inline constexpr int kTokenFormatVersion = 1;
inline constexpr int32_t kIgnoredLabel = -100;

// One entry of the .rows file.
struct RowExtent {
  int64_t start = 0;
  int64_t length = 0;
  int64_t targets = 0;
};

// One entry of the .places file.
struct RowPlace {
  // Among the lines of the .files file, from 0.
  int64_t file = 0;
  int64_t line = 0;
};

}  // namespace ballast
