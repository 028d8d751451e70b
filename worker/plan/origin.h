// What a job takes from another: a fork its parent's plan and state, or model.job its model.
#pragma once

#include "absl/status/statusor.h"
#include "ballast/v1/plan.pb.h"

namespace ballast {

// The origin's, with links of this job's own to all that lies in the other job's folder.
absl::StatusOr<v1::Plan> InheritPlan(const v1::PlanRequest& request);
absl::StatusOr<v1::SavedCheckpoint> InheritCheckpoint(const v1::PlanRequest& request,
                                                      const v1::Plan& plan);

// Exports the origin's checkpoint among the job's inputs, and returns the folder.
absl::StatusOr<std::string> InheritModel(const v1::PlanRequest& request);

}  // namespace ballast
