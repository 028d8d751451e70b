#pragma once

#include <optional>

#include "worker/trainer/engine/saver.h"
#include "worker/trainer/engine/stepper.h"

namespace ballast {

// The training loop of one rank: step, evaluate, report, save.
struct Loop {
  const v1::Assignment& assignment;
  const TokenFile& train;
  // Null without validation data.
  const TokenFile* validation;
  const Device& device;
  Collectives& ranks;
  Stepper& stepper;
  Saver& saver;
  AgentLink& agent;
  v1::TrainState state;

  // True at the run's end, false when asked to stop. Either way the last step is saved.
  absl::StatusOr<bool> Run();

 private:
  // Until an update is applied, or the data ends in skipped batches.
  absl::StatusOr<std::optional<v1::Step>> Advance();
  // Returns whether the loss is among the best that checkpoints are kept for.
  absl::StatusOr<bool> Evaluate(v1::Step& row);
  void Report(const v1::Step* row);
  bool finished() const;
};

}  // namespace ballast
