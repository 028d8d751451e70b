// How a status tells the server why an attempt ended.
#pragma once

#include "absl/strings/cord.h"
#include "ballast/v1/records.pb.h"
#include "common/status.h"

namespace ballast {

inline constexpr std::string_view kCausePayload = "ballast/cause";

template <typename... Parts>
absl::Status Failure(v1::Attempt::Cause cause, const Parts&... parts) {
  absl::Status status = absl::AbortedError(absl::StrCat(parts...));
  status.SetPayload(kCausePayload, absl::Cord(v1::Attempt::Cause_Name(cause)));
  return status;
}

// Any other status is the user's mistake if it says so, and otherwise worth a restart.
inline v1::Attempt::Cause CauseOf(const absl::Status& status) {
  v1::Attempt::Cause cause =
      absl::IsInvalidArgument(status) ? v1::Attempt::INVALID : v1::Attempt::CRASH;
  if (const auto name = status.GetPayload(kCausePayload)) {
    std::ignore = v1::Attempt::Cause_Parse(std::string(*name), &cause);
  }
  return cause;
}

}  // namespace ballast
