#pragma once

#include "absl/status/statusor.h"
#include "ballast/v1/plan.pb.h"

namespace ballast {

// What the job would do on this machine, or on the one that the request describes.
absl::StatusOr<v1::CheckResult> CheckPlan(const v1::PlanRequest& request, const v1::Plan& plan);

}  // namespace ballast
