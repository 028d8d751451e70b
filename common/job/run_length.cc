#include "common/job/run_length.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "common/base/status.h"
#include "common/base/units.h"

namespace ballast {

namespace {

// The whole epochs, and the rows of the part of one that follows them.
std::pair<int64_t, int64_t> EndOf(const v1::TrainingSpec& training, int64_t rows) {
  const double whole = std::floor(training.epochs());
  const auto batches = static_cast<double>(CeilDiv(rows, training.batch_size()));
  // 1.1 less 1 is a little over a tenth.
  const auto more = static_cast<int64_t>(std::ceil(((training.epochs() - whole) * batches) - 1e-9));
  return {static_cast<int64_t>(whole),
          std::min(rows, std::max<int64_t>(more, whole == 0 ? 1 : 0) * training.batch_size())};
}

int64_t BatchesLeft(const v1::TrainingSpec& training, int64_t rows, int64_t rows_seen) {
  const int64_t batch = training.batch_size();
  const auto [epochs, more_rows] = EndOf(training, rows);
  const int64_t later_epochs = epochs - (rows_seen / rows) - 1;
  if (later_epochs < -1) return 0;
  if (later_epochs < 0) return CeilDiv(std::max<int64_t>(0, more_rows - (rows_seen % rows)), batch);
  // Capped, so that an absurd product stays a large number.
  const int64_t per_epoch =
      std::min<int64_t>(CeilDiv(rows, batch), std::numeric_limits<int32_t>::max());
  return CeilDiv(rows - (rows_seen % rows), batch) + (later_epochs * per_epoch) +
         CeilDiv(more_rows, batch);
}

}  // namespace

absl::Status CheckLength(const v1::JobSpec& spec, int64_t rows, const v1::TrainState& saved) {
  const v1::TrainingSpec& training = spec.training();
  if (training.has_steps() && training.steps() < saved.step()) {
    return Invalid("training.steps is ", training.steps(), ", but the job has done ", saved.step(),
                   ". It is the total, not the number to add.");
  }
  if (training.has_epochs() &&
      EndOf(training, rows) <
          std::pair((saved.rows_seen() - 1) / rows,
                    saved.rows_seen() == 0 ? 0 : ((saved.rows_seen() - 1) % rows) + 1)) {
    return Invalid("training.epochs is ", training.epochs(), ", but the job has reached epoch ",
                   static_cast<double>(saved.rows_seen()) / static_cast<double>(rows),
                   ". It is the total, not the number to add.");
  }
  if (TotalSteps(spec, rows, saved) > std::numeric_limits<int32_t>::max()) {
    return Invalid("training.epochs makes more steps than the limit of 2^31 - 1.");
  }
  return absl::OkStatus();
}

int64_t TotalSteps(const v1::JobSpec& spec, int64_t rows, const v1::TrainState& state) {
  if (spec.training().has_steps()) return spec.training().steps();
  return state.step() + BatchesLeft(spec.training(), rows, state.rows_seen());
}

bool StopsEarly(const v1::JobSpec& spec, const v1::TrainState& state) {
  return spec.training().has_early_stopping() &&
         state.evaluations_without_gain() >= spec.training().early_stopping().patience();
}

bool IsFinished(const v1::JobSpec& spec, int64_t rows, const v1::TrainState& state) {
  return state.step() >= TotalSteps(spec, rows, state) || StopsEarly(spec, state);
}

int64_t EvaluationInterval(const v1::JobSpec& spec, int64_t rows, int64_t validation_rows) {
  if (spec.training().has_evaluate_every()) return spec.training().evaluate_every();
  // A tenth of the run, unless evaluations would then see more rows than training does.
  const int64_t steps = TotalSteps(spec, rows, {});
  return std::clamp(CeilDiv(validation_rows, spec.training().batch_size()), CeilDiv(steps, 10),
                    CeilDiv(steps, 2));
}

}  // namespace ballast
