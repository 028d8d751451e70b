// When a checkpoint is due. Pure.
#pragma once

#include "absl/time/time.h"
#include "ballast/v1/spec.pb.h"
#include "ballast/v1/state.pb.h"

namespace ballast {

// Between checkpoints, as far as the clock decides.
absl::Duration SaveInterval(const v1::CheckpointSpec& spec);
// By checkpoint.every_steps. One that a restart or a slow disk has missed is made up for.
bool IsStepDue(const v1::CheckpointSpec& spec, int saved_step, int step);
// Enters a validation loss, and returns whether checkpoint.keep_best wants its step.
bool RememberValidation(const v1::CheckpointSpec& spec, double loss, v1::TrainState& state);
// After a save has failed. `before` is 0 if the one before it worked.
absl::Duration NextRetryDelay(absl::Duration before);

}  // namespace ballast
