// Sizes, durations and times, as people write them and as protobuf holds them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "google/protobuf/timestamp.pb.h"

namespace ballast {

// "512MiB", "1.5 GB". A unit is required, and the size must be positive.
absl::StatusOr<int64_t> ParseBytes(std::string_view text);
// "90s", "10m", "1h 30m". A unit is required, and the duration must be positive.
absl::StatusOr<absl::Duration> ParseSpan(std::string_view text);

std::string FormatBytes(int64_t bytes);
std::string FormatSpan(absl::Duration duration);
// "1 rank", "2 ranks".
std::string Count(int64_t count, std::string_view noun);

google::protobuf::Timestamp ToProto(absl::Time time);
absl::Time FromProto(const google::protobuf::Timestamp& time);

// For deadlines and durations: unlike absl::Now, it does not step when the clock is set.
absl::Time SteadyNow();

constexpr int64_t CeilDiv(int64_t dividend, int64_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

}  // namespace ballast
