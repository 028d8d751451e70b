// How long a run is, and when it is evaluated. `rows` is the number of training rows.
#pragma once

#include "absl/status/status.h"
#include "ballast/v1/spec.pb.h"
#include "ballast/v1/state.pb.h"

namespace ballast {

// Refuses a run that would end before `saved`.
absl::Status CheckLength(const v1::JobSpec& spec, int64_t rows, const v1::TrainState& saved);

// The step at which the run ends if no more batches are skipped, and it does not stop early.
int64_t TotalSteps(const v1::JobSpec& spec, int64_t rows, const v1::TrainState& state);
bool StopsEarly(const v1::JobSpec& spec, const v1::TrainState& state);
bool IsFinished(const v1::JobSpec& spec, int64_t rows, const v1::TrainState& state);

// Steps between evaluations; 0 for none but the first and the last.
int64_t EvaluationInterval(const v1::JobSpec& spec, int64_t rows, int64_t validation_rows);

}  // namespace ballast
