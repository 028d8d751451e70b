#pragma once

#include <optional>

#include "common/job/room_watch.h"
#include "worker/trainer/engine/evaluator.h"
#include "worker/trainer/engine/saver.h"
#include "worker/trainer/engine/stepper.h"
#include "worker/trainer/engine/stragglers.h"

namespace ballast {

// The training loop of one rank: step, evaluate, report, save.
struct Loop {
  const v1::Assignment& assignment;
  const TokenFile& train;
  const std::optional<Evaluator>& evaluator;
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

  // Evaluates a run that has made no step.
  absl::Status ReportBaseline();
  // True at the run's end, false when asked to stop. Either way the last step is saved.
  absl::StatusOr<bool> Run();

 private:
  // Until an update is applied, or the data ends in skipped batches.
  absl::StatusOr<std::optional<v1::Step>> Advance(Stragglers::Load& load);
  absl::StatusOr<v1::Evaluation> Evaluate();
  // And reports the row, with the results in it. Only evaluations that are `due` can stop a run
  // early, so that a pause changes nothing.
  absl::Status EvaluateAfter(v1::Step& row, bool due);
  // The one all-gather between two steps. Returns whether to stop.
  bool Synchronize(const Stragglers::Load& load);
  void Report(const v1::Step* row, const v1::Evaluation* evaluation = nullptr);
  bool at_stop_step() const;
  bool finished() const;
};

}  // namespace ballast
