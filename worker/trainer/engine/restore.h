// Gives a rank the state that its attempt starts from.
#pragma once

#include "worker/trainer/checkpoint/snapshots.h"
#include "worker/trainer/engine/agent_link.h"
#include "worker/trainer/engine/stepper.h"
#include "worker/trainer/model/initial_weights.h"

namespace ballast {

inline bool IsRestoring(const v1::Assignment& job) {
  return job.has_snapshot() || !job.checkpoint().empty();
}

// Verifies and opens the model's files, as far as the attempt needs them.
absl::StatusOr<WeightFiles> OpenNeededFiles(const v1::Assignment& job, Model& model,
                                            const Collectives& ranks);

// Fills the stepper's tensors from the snapshot, the checkpoint or the model's files,
// and returns the rest of the state. `snapshots` may be null.
absl::StatusOr<v1::Snapshot> LoadStartingState(const v1::Assignment& job, const Model& model,
                                               const InitialWeights& initial,
                                               const Stepper& stepper, Snapshots* snapshots,
                                               Collectives& ranks);

// Collective. Refuses starting weights that are not finite, and warns of those beyond fp16.
absl::Status CheckWeights(const v1::Assignment& job, const Model& model, const Stepper& stepper,
                          Collectives& ranks, AgentLink& agent);

}  // namespace ballast
