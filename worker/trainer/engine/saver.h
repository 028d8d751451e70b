#pragma once

#include <optional>

#include "absl/time/time.h"
#include "worker/trainer/checkpoint/shards.h"
#include "worker/trainer/engine/agent_link.h"

namespace ballast {

// Decides when an attempt saves, saves, and tells the agent. Collective, except IsDue.
class Saver {
 public:
  // `saved_step` is the step of the state that the attempt starts from.
  Saver(const v1::Assignment& assignment, const std::vector<StateTensor>& tensors, int saved_step,
        Collectives& ranks, AgentLink& agent);

  // Nobody should learn at hour ten that the job cannot be saved.
  absl::Status Prove(int64_t checkpoint_bytes, int64_t total_steps);

  // Clocks differ, so ranks must agree on the answer before they act on it.
  bool IsDue(int step) const;
  // If it fails, training goes on and the next is due soon.
  void TrySave(const v1::TrainState& state, std::optional<double> validation_loss);
  // For the end and for a pause: tries until it succeeds.
  void MustSave(const v1::TrainState& state, std::optional<double> validation_loss);

 private:
  bool Save(const v1::TrainState& state, std::optional<double> validation_loss, bool blocking);

  const v1::Assignment& assignment_;
  const std::vector<StateTensor>& tensors_;
  Collectives& ranks_;
  AgentLink& agent_;
  int saved_step_;
  absl::Duration interval_;
  absl::Time due_;
  absl::Duration retry_delay_ = absl::ZeroDuration();
};

}  // namespace ballast
