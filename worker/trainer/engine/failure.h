// How a status tells the server why an attempt ended.
#pragma once

#include "absl/strings/cord.h"
#include "ballast/v1/rank.pb.h"
#include "common/base/proto_json.h"
#include "common/base/status.h"

namespace ballast {

inline constexpr std::string_view kFailurePayload = "ballast/failure";

// `facts` are all of the failure but its message.
inline absl::Status Failure(const v1::RankFailure& facts, std::string_view message) {
  absl::Status status = absl::AbortedError(message);
  const std::string bytes = facts.SerializeAsString();
  status.SetPayload(kFailurePayload, absl::Cord(bytes));
  return status;
}

template <typename... Parts>
absl::Status Failure(v1::Attempt::Cause cause, const Parts&... parts) {
  v1::RankFailure facts;
  facts.set_cause(cause);
  return Failure(facts, absl::StrCat(parts...));
}

// Any other status is the user's mistake or the storage's if it says so, and otherwise worth a
// restart.
inline v1::RankFailure FailureOf(const absl::Status& status) {
  v1::RankFailure failure;
  failure.set_cause(absl::IsInvalidArgument(status) ? v1::Attempt::INVALID : v1::Attempt::CRASH);
  if (absl::IsUnavailable(status)) {
    failure.set_cause(v1::Attempt::STORAGE);
    failure.set_storage_away(true);
  }
  if (const auto facts = status.GetPayload(kFailurePayload)) {
    std::ignore = failure.ParseFromString(std::string(*facts));
  }
  failure.set_message(AsUtf8(status.message()));
  return failure;
}

}  // namespace ballast
