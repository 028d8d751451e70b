// Turns a spec into a plan: runs ballast-prepare, and checks what it found
// against the model. It needs no LibTorch and no GPU.
#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "ballast/v1/manifest.pb.h"
#include "ballast/v1/plan.pb.h"

namespace ballast {

using ProgressSink = std::function<void(const std::string&)>;

// INVALID_ARGUMENT for the user's mistakes; another error may pass on a retry.
absl::StatusOr<v1::Plan> MakePlan(const v1::PlanRequest& request,
                                  const std::optional<v1::Manifest>& resumed,
                                  const ProgressSink& progress);

}  // namespace ballast
