#include "worker/trainer/engine/loop.h"

#include <algorithm>
#include <cmath>

#include "common/base/units.h"
#include "common/job/results.h"
#include "common/job/run_length.h"
#include "common/job/spec.h"
#include "worker/trainer/engine/failure.h"
#include "worker/trainer/policy/early_stopping.h"
#include "worker/trainer/policy/saving.h"

namespace ballast {
namespace {

// From the third step on, or at the end of a shorter run.
bool MostlyWidened(const v1::TrainState& state, bool finished) {
  return 2 * state.widened_steps() > state.step() && (state.step() >= 3 || finished);
}

}  // namespace

absl::Status Loop::ReportBaseline() {
  if (!evaluator || now.state().step() > 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(const v1::Evaluation baseline, Evaluate());
  Report(nullptr, &baseline);
  return absl::OkStatus();
}

absl::StatusOr<bool> Loop::Run() {
  const v1::TrainState& state = now.state();
  const int64_t evaluate_every =
      EvaluationInterval(assignment.spec(), train.rows(), assignment.plan().validation().rows());
  bool evaluated = now.has_validation_loss();
  bool advised = false;
  v1::Step row;
  row.set_step(state.step());
  // A restart may have cut a checkpoint short that is still due.
  bool stop = assignment.has_snapshot() && Synchronize({});
  while (!finished() && !stop) {
    Stragglers::Load load;
    ASSIGN_OR_RETURN(const std::optional<v1::Step> next, Advance(load));
    if (!next) break;
    row = *next;
    now.clear_validation_loss();
    now.clear_among_best();
    const bool due = evaluate_every > 0 && row.step() % evaluate_every == 0;
    evaluated = evaluator && (due || (at_stop_step() && assignment.evaluates_stop_step()));
    if (evaluated) {
      RETURN_IF_ERROR(EvaluateAfter(row, due));
    } else {
      Report(&row);
    }
    if (!advised && MostlyWidened(state, finished())) {
      advised = true;
      agent.Announce(v1::Event::WARNING, state.step(),
                     absl::StrCat(state.widened_steps(), " of ", state.step(),
                                  " steps did not fit in fp16 and ran twice. This job "
                                  "should use training.precision: bf16."));
    }
    stop = Synchronize(load);
    RETURN_IF_ERROR(saver.fault());
  }
  if (state.step() == 0) {
    const bool overflowed =
        state.overflows() > 0 && assignment.spec().loss_scale().on_overflow() == "skip";
    return Failure(
        v1::Attempt::DIVERGED, "All ", state.skipped_steps(), " batches ",
        overflowed ? "overflowed" : "diverged", " and were skipped, so nothing was learned.",
        overflowed ? " Set loss_scale.on_overflow to replay, or lower loss_scale.initial." : "");
  }
  if (evaluator && finished() && !evaluated) RETURN_IF_ERROR(EvaluateAfter(row, /*due=*/false));
  saver.MustSave(now);
  RETURN_IF_ERROR(saver.fault());
  return finished();
}

absl::StatusOr<std::optional<v1::Step>> Loop::Advance(Stragglers::Load& load) {
  v1::TrainState& state = *now.mutable_state();
  const absl::Time began = SteadyNow();
  const int overflows_before = state.overflows();
  ranks.TakeWaitTime();
  while (!finished()) {
    ASSIGN_OR_RETURN(StepOutcome outcome,
                     stepper.Step(train, state, [&] { saver.AwaitSnapshot(); }));
    for (const v1::Event& event : outcome.events) agent.Announce(event);
    load.tokens += static_cast<double>(outcome.tokens);
    if (!outcome.row) {
      Report(nullptr);
      continue;
    }
    const absl::Duration waited = ranks.TakeWaitTime();
    const absl::Time ended = SteadyNow();
    load.busy_seconds = absl::ToDoubleSeconds(ended - began - waited);
    v1::Step& row = *outcome.row;
    row.set_overflows(state.overflows() - overflows_before);
    row.set_seconds(absl::ToDoubleSeconds(ended - began));
    *row.mutable_end_time() = ToProto(absl::Now());
    row.set_attempt(assignment.attempt());
    return outcome.row;
  }
  return std::nullopt;
}

absl::StatusOr<v1::Evaluation> Loop::Evaluate() {
  const int step = now.state().step();
  v1::RankReport doing;
  doing.set_activity(step == 0 ? "Evaluating before step 1."
                               : absl::StrCat("Evaluating step ", step, "."));
  agent.Announce(doing);
  ASSIGN_OR_RETURN(v1::Evaluation evaluation, evaluator.value().Run(step, stepper, ranks));
  if (assignment.plan().has_validation() && !evaluation.has_loss()) {
    agent.Announce(
        v1::Event::WARNING, step,
        absl::StrCat("The validation loss at step ", step, " is not finite, and is left out."));
  }
  return evaluation;
}

absl::Status Loop::EvaluateAfter(v1::Step& row, bool due) {
  const absl::Time began = SteadyNow();
  ASSIGN_OR_RETURN(const v1::Evaluation evaluation, Evaluate());
  row.set_evaluation_seconds(absl::ToDoubleSeconds(SteadyNow() - began));
  const v1::JobSpec& spec = assignment.spec();
  if (due && spec.training().has_early_stopping()) {
    CountEvaluation(spec.training().early_stopping(),
                    evaluation.has_loss() ? evaluation.loss() : NAN, *now.mutable_state());
  }
  if (evaluation.has_loss()) {
    row.set_validation_loss(evaluation.loss());
    (*row.mutable_logged())[kTokenAccuracy] = evaluation.token_accuracy();
    now.set_validation_loss(evaluation.loss());
    now.set_among_best(
        RememberValidation(spec.checkpoint(), evaluation.loss(), *now.mutable_state()));
  }
  for (const auto& [source, loss] : evaluation.source_losses()) {
    (*row.mutable_logged())["validation_loss/" + source] = loss;
  }
  Report(&row, &evaluation);
  return absl::OkStatus();
}

bool Loop::Synchronize(const Stragglers::Load& load) {
  const int step = now.state().step();
  int requests = 0;
  int tally = 0;
  std::vector<Stragglers::Load> loads;
  saver.NoteState(now);
  bool has_room = room && room->Look(device.RoomBytes(), SteadyNow());
  for (const auto& theirs :
       ranks.Exchange({1.0 * agent.TakeRequests(), 1.0 * saver.VoteAt(step), load.busy_seconds,
                       load.tokens, has_room ? 1.0 : 0.0})) {
    requests |= static_cast<int>(theirs[0]);
    tally |= static_cast<int>(theirs[1]);
    loads.push_back({.busy_seconds = theirs[2], .tokens = theirs[3]});
    has_room = has_room && theirs[4] != 0;
  }
  if (room && has_room) {
    room->BeginAgain();
    v1::RankReport report;
    report.set_room_again(true);
    agent.Announce(report);
  }
  if (const auto message = stragglers.Note(loads))
    agent.Announce(v1::Event::STRAGGLER, step, *message);
  if ((requests & AgentLink::kStop) != 0 || finished() || at_stop_step()) return true;
  if ((requests & AgentLink::kYield) != 0) return saver.SaveToYield(now);
  saver.Act(now, tally);
  return false;
}

void Loop::Report(const v1::Step* row, const v1::Evaluation* evaluation) {
  agent.ReportPeak(device.PeakTensorBytes());
  v1::RankReport report;
  v1::RankReport::Progress& progress = *report.mutable_progress();
  *progress.mutable_state() = now.state();
  // The server has no use for them at every step.
  progress.mutable_state()->clear_recent_losses();
  progress.mutable_state()->clear_best_losses();
  if (row != nullptr) *progress.mutable_step() = *row;
  if (evaluation != nullptr) *progress.mutable_evaluation() = *evaluation;
  agent.Announce(report);
}

bool Loop::at_stop_step() const {
  return assignment.stop_step() > 0 && now.state().step() >= assignment.stop_step();
}

bool Loop::finished() const { return IsFinished(assignment.spec(), train.rows(), now.state()); }

}  // namespace ballast
