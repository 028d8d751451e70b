#pragma once

#include <optional>

#include "worker/trainer/engine/saver.h"
#include "worker/trainer/engine/stepper.h"
#include "worker/trainer/engine/stragglers.h"
#include "worker/trainer/policy/room_watch.h"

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
  // The present state, as a snapshot of it would be recorded.
  v1::Snapshot now;
  // While another process keeps the job from its own layout.
  std::optional<RoomWatch> room;
  Stragglers stragglers = {};

  // True at the run's end, false when asked to stop. Either way the last step is saved.
  absl::StatusOr<bool> Run();

 private:
  // Until an update is applied, or the data ends in skipped batches.
  absl::StatusOr<std::optional<v1::Step>> Advance(Stragglers::Load& load);
  absl::Status Evaluate(v1::Step& row);
  // The one all-gather between two steps. Returns whether to stop.
  bool Synchronize(const Stragglers::Load& load);
  void Report(const v1::Step* row);
  bool finished() const;
};

}  // namespace ballast
