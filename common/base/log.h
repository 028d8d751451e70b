#pragma once

#include <cstdio>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace ballast {

// Writes one timed line to standard error. Abseil's LOG is not used because
// LibTorch defines macros of the same names.
template <typename... Parts>
void Log(const Parts&... parts) {
  const std::string line = absl::StrCat(
      absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ ", absl::Now(), absl::UTCTimeZone()), parts..., "\n");
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace ballast
