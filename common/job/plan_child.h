#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "ballast/v1/plan.pb.h"

namespace ballast {

// Gives the request to one of the Python programs, and each of its reports to `take`, until that
// returns true. One that says `invalid` is an error.
absl::Status AskChild(const std::vector<std::string>& arguments, const v1::PlanRequest& request,
                      const std::function<absl::StatusOr<bool>(v1::PlanReport&)>& take);

}  // namespace ballast
