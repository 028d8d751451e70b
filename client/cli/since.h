#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "google/protobuf/timestamp.pb.h"

namespace ballast {

// The value of --since: a span back from now, as 7d or 90m, or a date with or without a time.
absl::StatusOr<google::protobuf::Timestamp> ParseSince(const std::string& text);

}  // namespace ballast
