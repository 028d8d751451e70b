#include "server/job/progress.h"

#include <algorithm>

#include "common/base/units.h"
#include "common/job/records.h"
#include "common/job/run_length.h"
#include "common/job/spec.h"
#include "server/job/checkpoints.h"
#include "server/job/replay.h"

namespace ballast {
namespace {

void ChargeLoss(JobEdit& edit, int steps, double seconds) {
  if (edit.record.failed_attempt() == 0) return;
  v1::Attempt& failed = *edit.job.mutable_attempts(edit.record.failed_attempt() - 1);
  failed.set_lost_steps(std::max(0, failed.lost_steps() + steps));
  failed.set_lost_seconds(failed.lost_seconds() + seconds);
  edit.store.PutAttempt(edit.job.id(), failed);
}

// Each name is a series for Prometheus, so those past the limit are taken out of `step`.
void KeepLogged(JobEdit& edit, v1::Step& step) {
  constexpr size_t kMostNames = 64;
  auto& newest = *edit.job.mutable_logged();
  for (const auto& [name, value] : LoggedIn(step)) {
    if (newest.size() < kMostNames || newest.contains(name)) {
      newest[name] = value;
      continue;
    }
    step.mutable_logged()->erase(name);
    if (edit.record.logs_too_much()) continue;
    edit.record.set_logs_too_much(true);
    edit.Note(v1::Event::WARNING, absl::StrCat("A job may log ", kMostNames, " names, so \"", name,
                                               "\" and any other new one are left out."));
  }
}

}  // namespace

void RecordProgress(JobEdit& edit, const v1::RankReport::Progress& progress) {
  edit.store.PassSteps(edit.job.id(), edit.job.step(),
                       progress.state().step() - (progress.has_step() ? 1 : 0));
  AdoptState(edit, progress.state());
  edit.attempt().set_end_step(edit.job.step());
  edit.job.clear_activity();
  if (progress.has_evaluation()) edit.store.PutEvaluation(edit.job.id(), progress.evaluation());
  if (!progress.has_step()) return progress.has_evaluation() ? RefreshResults(edit) : void();
  v1::Step step = progress.step();
  KeepLogged(edit, step);
  if (step.step() != edit.record.last_step().step()) {
    CheckReplayedStep(edit, step);
    edit.record.set_kept_seconds(edit.record.kept_seconds() + step.seconds());
    (*edit.record.mutable_last_step() = step).clear_evaluation_seconds();
    *edit.record.mutable_progress_time() = step.end_time();
  } else if (step.has_validation_loss()) {
    // The final evaluation came after the step was reported, and perhaps saved.
    edit.record.mutable_last_step()->set_validation_loss(step.validation_loss());
    if (auto saved = NewestCheckpoint(edit); saved && saved->checkpoint.step() == step.step()) {
      saved->checkpoint.set_validation_loss(step.validation_loss());
      edit.store.PutCheckpoint(edit.job.id(), *saved);
    }
  }
  for (const auto& [name, value] : step.logged())
    (*edit.record.mutable_last_step()->mutable_logged())[name] = value;
  v1::Step& last = *edit.record.mutable_last_step();
  if (const double more = step.evaluation_seconds() - last.evaluation_seconds(); more > 0) {
    edit.record.set_kept_seconds(edit.record.kept_seconds() + more);
    last.set_evaluation_seconds(step.evaluation_seconds());
    *edit.record.mutable_progress_time() =
        ToProto(FromProto(edit.record.progress_time()) + absl::Seconds(more));
  }
  edit.store.PutStep(edit.job.id(), last);
  if (step.has_validation_loss()) return RefreshResults(edit);
  edit.job.mutable_results()->set_loss(edit.store.MeanLoss(edit.job.id()).value_or(step.loss()));
}

void RefreshResults(JobEdit& edit) {
  const v1::Results& results = *edit.job.mutable_results() = edit.store.ReadResults(edit.job);
  // The trainer logs only what its evaluations find.
  if (!edit.can().reports_steps) return;
  edit.job.clear_logged();
  if (!results.has_validation_loss()) return;
  for (const v1::Step& row : edit.store.ListSteps(edit.job.id(), results.validation_step() - 1, 1))
    *edit.job.mutable_logged() = row.logged();
}

void AdoptState(JobEdit& edit, const v1::TrainState& state) {
  *edit.record.mutable_state() = state;
  edit.job.set_step(state.step());
  edit.job.set_overflows(state.overflows());
  edit.job.set_skipped_steps(state.skipped_steps());
  edit.job.set_widened_steps(state.widened_steps());
  if (edit.record.has_plan() && edit.can().has_fixed_inputs) {
    edit.job.set_total_steps(static_cast<int32_t>(
        TotalSteps(edit.job.spec(), edit.record.plan().train().rows(), state)));
  }
  v1::JobRecord::Highest& highest = *edit.record.mutable_highest();
  // A new step is what earns a job its restarts back.
  if (state.step() > highest.step()) {
    edit.record.set_fruitless_restarts(0);
    edit.record.clear_storage_waits();
  }
  highest.set_step(std::max(highest.step(), state.step()));
  highest.set_overflows(std::max(highest.overflows(), state.overflows()));
  highest.set_skipped_steps(std::max(highest.skipped_steps(), state.skipped_steps()));
  highest.set_widened_steps(std::max(highest.widened_steps(), state.widened_steps()));
  highest.set_target_tokens(std::max(highest.target_tokens(), state.target_tokens()));
}

void GoBackTo(JobEdit& edit, const v1::TrainState& state) {
  ChargeLoss(edit, edit.job.step() - state.step(), 0);
  AdoptState(edit, state);
}

void DiscardLaterRows(JobEdit& edit) {
  const double seconds = edit.store.SecondsOfStepsAfter(edit.job.id(), edit.job.step());
  edit.store.DeleteStepsAfter(edit.job.id(), edit.job.step());
  edit.record.set_kept_seconds(edit.record.kept_seconds() - seconds);
  ChargeLoss(edit, 0, seconds);
  const std::vector<v1::Step> last = edit.store.ListSteps(edit.job.id(), edit.job.step() - 1, 1);
  edit.record.clear_last_step();
  if (!last.empty()) *edit.record.mutable_last_step() = last.front();
  RefreshResults(edit);
}

void Rewind(JobEdit& edit) {
  // The rows may lead to a checkpoint that is yet to be found, or taken from a parent.
  if (edit.record.unsearched() || edit.record.has_origin()) return;
  const std::optional<StoredCheckpoint> checkpoint = NewestCheckpoint(edit);
  // A script may have saves of its own. Only it knows where it goes on from, so its rows stay
  // until it says.
  if (edit.can().resumes || checkpoint || edit.record.has_snapshot()) {
    GoBackTo(edit, edit.record.has_snapshot() ? edit.record.snapshot().state()
                                              : checkpoint.value_or(StoredCheckpoint()).state);
  }
  if (edit.can().resumes) DiscardLaterRows(edit);
  edit.record.clear_last_checkpoint_time();
  edit.record.set_last_checkpoint_step(checkpoint ? checkpoint->checkpoint.step() : 0);
  if (checkpoint)
    *edit.record.mutable_last_checkpoint_time() = checkpoint->checkpoint.create_time();
}

void ChargeUntil(JobEdit& edit, absl::Time time) {
  if (edit.record.has_progress_time()) {
    ChargeLoss(edit, 0,
               std::max(0.0, absl::ToDoubleSeconds(time - FromProto(edit.record.progress_time()))));
  }
  *edit.record.mutable_progress_time() = ToProto(time);
}

}  // namespace ballast
