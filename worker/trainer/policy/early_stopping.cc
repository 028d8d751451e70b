#include "worker/trainer/policy/early_stopping.h"

#include <cmath>

namespace ballast {

void CountEvaluation(const v1::EarlyStoppingSpec& spec, double loss, v1::TrainState& state) {
  const bool gains = std::isfinite(loss) &&
                     (!state.has_loss_to_beat() || loss < state.loss_to_beat() - spec.min_delta());
  if (gains) state.set_loss_to_beat(loss);
  state.set_evaluations_without_gain(gains ? 0 : state.evaluations_without_gain() + 1);
}

}  // namespace ballast
