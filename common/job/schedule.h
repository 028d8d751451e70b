#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "ballast/v1/spec.pb.h"

namespace ballast {

// The learning rate of the update that follows `done` of `total`: transformers'
// factor at `done`, times the peak.
double LearningRate(const v1::OptimizerSpec& spec, int64_t done, int64_t total);

// How many first steps have the same rate under both, up to the end of a constant phase.
int64_t StepsAtEqualRates(const v1::OptimizerSpec& a, int64_t total_a, const v1::OptimizerSpec& b,
                          int64_t total_b);

int64_t WarmupSteps(const v1::OptimizerSpec& spec, int64_t total);

// Refuses a schedule whose phases do not fit in `total` steps.
absl::Status CheckSchedule(const v1::OptimizerSpec& spec, int64_t total);

}  // namespace ballast
