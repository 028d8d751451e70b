#include "worker/trainer/policy/saving.h"

#include <algorithm>

#include "common/base/units.h"

namespace ballast {

absl::Duration SaveInterval(const v1::CheckpointSpec& spec) {
  if (spec.has_every_steps()) return absl::InfiniteDuration();
  return ParseSpan(spec.every()).value_or(absl::InfiniteDuration());
}

bool IsStepDue(const v1::CheckpointSpec& spec, int saved_step, int step) {
  const int every = spec.every_steps();
  return every > 0 && step / every > saved_step / every;
}

bool RememberValidation(const v1::CheckpointSpec& spec, double loss, v1::TrainState& state) {
  auto& best = *state.mutable_best_losses();
  const bool among_best = std::ranges::upper_bound(best, loss) - best.begin() < spec.keep_best();
  best.Add(loss);
  std::ranges::sort(best);
  best.Truncate(std::min(spec.keep_best(), best.size()));
  return among_best;
}

absl::Duration NextRetryDelay(absl::Duration before) {
  return std::clamp(2 * before, absl::Seconds(1), absl::Seconds(60));
}

}  // namespace ballast
