#include "worker/trainer/engine/loop.h"

#include <algorithm>
#include <cmath>

#include "common/spec.h"
#include "common/units.h"
#include "worker/trainer/engine/failure.h"

namespace ballast {
namespace {

// From the third step on, or at the end of a shorter run.
bool MostlyWidened(const v1::TrainState& state, bool finished) {
  return 2 * state.widened_steps() > state.step() && (state.step() >= 3 || finished);
}

std::optional<double> ValidationLoss(const v1::Step& row) {
  return row.has_validation_loss() ? std::optional(row.validation_loss()) : std::nullopt;
}

}  // namespace

absl::StatusOr<bool> Loop::Run() {
  const int evaluate_every = assignment.spec().training().evaluate_every();
  bool advised = false;
  bool stop = false;
  v1::Step row;
  row.set_step(state.step());
  while (!finished() && !stop) {
    ASSIGN_OR_RETURN(const std::optional<v1::Step> next, Advance());
    if (!next) break;
    row = *next;
    bool among_best = false;
    if (validation != nullptr && evaluate_every > 0 && row.step() % evaluate_every == 0) {
      ASSIGN_OR_RETURN(among_best, Evaluate(row));
    }
    Report(&row);
    if (!advised && MostlyWidened(state, finished())) {
      advised = true;
      agent.Warn(state.step(), absl::StrCat(state.widened_steps(), " of ", state.step(),
                                            " steps did not fit in fp16 and ran twice. This job "
                                            "should use training.precision: bf16."));
    }

    bool due = among_best;
    for (const auto& wishes : ranks.Exchange(
             {agent.StopRequested() ? 1.0 : 0.0, saver.IsDue(state.step()) ? 1.0 : 0.0})) {
      stop = stop || wishes[0] != 0;
      due = due || wishes[1] != 0;
    }
    if (due && !stop && !finished()) saver.TrySave(state, ValidationLoss(row));
  }
  if (state.step() == 0) {
    return Failure(v1::Attempt::DIVERGED, "All ", state.skipped_steps(),
                   " batches overflowed and were skipped, so nothing was learned. Set "
                   "loss_scale.on_overflow to replay, or lower loss_scale.initial.");
  }
  if (validation != nullptr && finished() && !row.has_validation_loss()) {
    RETURN_IF_ERROR(Evaluate(row).status());
    Report(&row);
  }
  saver.MustSave(state, ValidationLoss(row));
  return finished();
}

absl::StatusOr<std::optional<v1::Step>> Loop::Advance() {
  const absl::Time began = absl::Now();
  const int overflows_before = state.overflows();
  while (!finished()) {
    ASSIGN_OR_RETURN(StepOutcome outcome, stepper.Step(train, state));
    for (const v1::Event& event : outcome.events) agent.Announce(event);
    if (!outcome.row) {
      Report(nullptr);
      continue;
    }
    const absl::Time now = absl::Now();
    v1::Step& row = *outcome.row;
    row.set_overflows(state.overflows() - overflows_before);
    row.set_seconds(absl::ToDoubleSeconds(now - began));
    *row.mutable_end_time() = ToProto(now);
    row.set_attempt(assignment.attempt());
    return outcome.row;
  }
  return std::nullopt;
}

absl::StatusOr<bool> Loop::Evaluate(v1::Step& row) {
  ASSIGN_OR_RETURN(const double loss, stepper.Evaluate(*validation));
  if (!std::isfinite(loss)) {
    agent.Warn(row.step(), absl::StrCat("The validation loss at step ", row.step(),
                                        " is not finite, and is left out."));
    return false;
  }
  row.set_validation_loss(loss);
  auto& best = *state.mutable_best_losses();
  const int keep = assignment.spec().checkpoint().keep_best();
  const bool among_best = std::ranges::upper_bound(best, loss) - best.begin() < keep;
  best.Add(loss);
  std::ranges::sort(best);
  best.Truncate(std::min(keep, best.size()));
  return among_best;
}

void Loop::Report(const v1::Step* row) {
  agent.ReportPeak(device.PeakTensorBytes());
  v1::RankReport report;
  *report.mutable_progress()->mutable_state() = state;
  if (row != nullptr) *report.mutable_progress()->mutable_step() = *row;
  agent.Announce(report);
}

bool Loop::finished() const { return IsFinished(assignment.spec(), train.rows(), state); }

}  // namespace ballast
