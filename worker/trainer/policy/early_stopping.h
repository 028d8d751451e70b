#pragma once

#include "ballast/v1/spec.pb.h"
#include "ballast/v1/state.pb.h"

namespace ballast {

// Enters a validation loss in what StopsEarly goes by. One that is not finite is no gain.
void CountEvaluation(const v1::EarlyStoppingSpec& spec, double loss, v1::TrainState& state);

}  // namespace ballast
