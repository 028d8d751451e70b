#include "server/job/forks.h"

#include "common/base/status.h"
#include "common/job/run_length.h"
#include "common/job/schedule.h"
#include "common/job/spec.h"
#include "common/job/spec_fields.h"
#include "server/job/replay.h"
#include "server/job/requests.h"

namespace ballast {

namespace {

using v1::Event;
using v1::Job;

std::optional<StoredCheckpoint> CheckpointUpTo(Store& store, const v1::JobRecord& record,
                                               int step) {
  std::optional<StoredCheckpoint> found;
  for (StoredCheckpoint& each : store.ListCheckpoints(record.job().id())) {
    if (each.checkpoint.state() == v1::Checkpoint::COMMITTED && each.checkpoint.step() <= step)
      found = std::move(each);
  }
  return found;
}

void Borrow(JobEdit& edit, const v1::JobRecord& lender, const std::string& checkpoint) {
  v1::Origin& origin = *edit.record.mutable_origin();
  *origin.mutable_plan() = lender.plan();
  origin.set_checkpoint(checkpoint);
  edit.record.set_held(false);
  edit.store.PutLoan(
      {.borrower = edit.job.id(), .lender = lender.job().id(), .checkpoint = checkpoint});
}

// Those that tell of the steps, and not of the parent's attempts.
void CopyEvents(JobEdit& edit, const v1::JobRecord& parent, int last_step) {
  constexpr std::array kKinds = {Event::OVERFLOWED, Event::BATCH_SKIPPED, Event::STEP_WIDENED,
                                 Event::SETTINGS_CHANGED};
  for (Event& event : edit.store.ListEvents(parent.job().id(), 0, -1)) {
    if (event.step() > last_step || std::ranges::count(kKinds, event.kind()) == 0) continue;
    edit.record.set_events(edit.record.events() + 1);
    event.set_number(edit.record.events());
    event.clear_attempt();
    edit.store.AddEvent(edit.job.id(), event);
  }
}

// The steps after `saved`, up to `until`, are replayed.
void TakeSettings(JobEdit& edit, const v1::JobRecord& parent, int saved, int until) {
  v1::Settings next;
  for (const v1::Settings& each : SettingsOf(edit.store, parent)) {
    if (each.after_step() < until) edit.store.PutSettings(edit.job.id(), each);
    if (each.after_step() <= until) next = each;
  }
  edit.record.clear_layout();
  if (!NeedsNewLayout(next.spec(), edit.job.spec())) {
    *edit.record.mutable_layout() = next.layout();
  } else if (next.spec().resources().device() == edit.job.spec().resources().device()) {
    edit.record.mutable_layout()->set_device(next.layout().device());
  }
  if (until <= saved) return;
  edit.record.set_replay_until(until);
  for (const v1::Step& row : edit.store.ListSteps(parent.job().id(), until - 1, 1))
    *edit.record.mutable_expected_step() = row;
}

void TakeSteps(JobEdit& edit, const v1::JobRecord& parent, int step, int replay_until) {
  const v1::Job& other = parent.job();
  const v1::Checkpoint saved =
      CheckpointUpTo(edit.store, parent, step).value_or(StoredCheckpoint()).checkpoint;
  Borrow(edit, parent, saved.path());
  edit.record.set_plan_outdated(parent.plan_outdated() || NeedsNewPlan(parent, edit.job.spec()));
  *edit.record.mutable_batches_to_skip() = parent.batches_to_skip();
  edit.job.set_validation_changed_step(std::min(other.validation_changed_step(), saved.step()));
  TakeSettings(edit, parent, saved.step(), replay_until);
  if (saved.step() > 0) {
    edit.store.CopyHistory(other.id(), edit.job.id(), saved.step());
    CopyEvents(edit, parent, saved.step());
  }
  v1::Ancestor& ancestor = *edit.job.add_lineage();
  ancestor.set_id(other.id());
  ancestor.set_name(other.name());
  ancestor.set_step(step);
  edit.job.mutable_lineage()->MergeFrom(other.lineage());
  for (const v1::Change& change : other.changes()) {
    if (change.step() <= replay_until) *edit.job.add_changes() = change;
  }
  edit.Note(
      Event::STATE_CHANGED,
      absl::StrCat(
          "It goes on from step ", step, " of ", other.id(),
          saved.step() == step ? "" : absl::StrCat(", by a replay from step ", saved.step()), "."));
}

// As they were at that step.
v1::JobSpec SpecAt(Store& store, const v1::JobRecord& record, int step) {
  v1::JobSpec spec;
  for (const v1::Settings& each : SettingsOf(store, record)) {
    if (each.after_step() < std::max(step, 1)) spec = each.spec();
  }
  return spec;
}

}  // namespace

absl::Status CheckFork(Store& store, const v1::JobRecord& parent, int step,
                       const v1::JobSpec& spec) {
  const v1::Job& job = parent.job();
  const auto cannot = [&](const auto&... why) {
    return absl::FailedPreconditionError(absl::StrCat(job.id(), " cannot be forked: ", why...));
  };
  if (!AbilitiesOf(job.spec()).has_fixed_inputs) {
    return cannot(
        "only its command knows how to repeat a step. checkpoint.resume_from goes on from one of "
        "its checkpoints.");
  }
  if (!parent.closed_reason().empty()) return cannot("its files were deleted.");
  if (!parent.has_plan()) return cannot("it has not been prepared.");
  if (step < 0 || step > job.step())
    return Invalid("step is ", step, ", and ", job.id(), " has steps 0 to ", job.step(), ".");
  RETURN_IF_ERROR(CheckResumable(job.spec(), spec));
  const std::optional<StoredCheckpoint> saved = CheckpointUpTo(store, parent, step);
  if (!saved && job.spec().checkpoint().has_resume_from()) {
    return cannot("it began from checkpoint.resume_from, and has kept no checkpoint up to step ",
                  step, ".");
  }
  v1::TrainState state = saved.value_or(StoredCheckpoint()).state;
  state.set_step(step);
  for (const v1::Step& row : store.ListSteps(job.id(), step - 1, step > 0 ? 1 : 0))
    state.set_rows_seen(std::max(state.rows_seen(), row.rows_seen()));
  const int64_t rows = parent.plan().train().rows();
  RETURN_IF_ERROR(CheckLength(spec, rows, state));
  return CheckSchedule(spec.optimizer(), TotalSteps(spec, rows, {}));
}

void StartFrom(JobEdit& edit, const v1::JobRecord& parent, int step) {
  step == 0 ? Borrow(edit, parent, "") : TakeSteps(edit, parent, step, step);
  if (step == 0) edit.record.set_plan_outdated(NeedsNewPlan(parent, edit.job.spec()));
}

void Fork(JobEdit& edit, const v1::JobRecord& parent, int step) {
  // With nothing changed it follows the parent all the way, through any resume or fallback.
  const bool is_same =
      ChangesBetween(StepSettingsOf(parent.job().spec()), StepSettingsOf(edit.job.spec())).empty();
  TakeSteps(edit, parent, step, is_same ? parent.job().step() : step);
  v1::JobSpec before = parent.job().spec();
  if (!is_same) {
    before = WithStepSettings(before, SpecAt(edit.store, parent, step));
    *before.mutable_resources() = parent.job().spec().resources();
  }
  before.set_name(edit.job.name());
  NoteChanges(edit, before, step, parent.plan().train().rows());
}

absl::Status ResolveAfter(Store& store, v1::JobSpec& spec) {
  if (!spec.has_after()) return absl::OkStatus();
  const absl::StatusOr<std::string> id = store.ResolveJob(spec.after());
  if (!id.ok())
    return Invalid(spec.model().has_job() ? "model.job: " : "after: ", id.status().message());
  spec.set_after(*id);
  if (spec.model().has_job()) spec.mutable_model()->set_job(*id);
  const v1::JobRecord awaited = store.FindJob(*id).value_or(v1::JobRecord());
  const Transition next = AfterWaitingFor(&awaited, spec);
  return next.state == Job::FAILED ? absl::FailedPreconditionError(next.reason) : absl::OkStatus();
}

Transition AfterWaitingFor(const v1::JobRecord* awaited, const v1::JobSpec& spec) {
  const auto fail = [&](const auto&... why) {
    return Transition{
        .state = Job::FAILED,
        .reason = absl::StrCat("It is to start after ", spec.after(), ", which ", why...)};
  };
  if (awaited == nullptr) return fail("has been deleted.");
  const v1::Job& job = awaited->job();
  if (job.state() == Job::FAILED || job.state() == Job::CANCELLED) {
    return fail("is ", Job::State_Name(job.state()), ". Resume that job first.");
  }
  if (spec.model().has_job()) {
    if (!AbilitiesOf(job.spec()).exports)
      return fail("runs a command, and so has no model for model.job.");
    if (!awaited->closed_reason().empty()) return fail("has no files any more.");
    if (job.spec().model().trust_remote_code() && !spec.model().trust_remote_code()) {
      return fail("runs its model's own code. Set model.trust_remote_code here too.");
    }
  }
  if (job.state() == Job::SUCCEEDED) return {.state = Job::PREPARING};
  return {.state = Job::QUEUED, .reason = absl::StrCat("Waiting for ", job.id(), " to succeed.")};
}

void StartAfter(JobEdit& edit, const v1::JobRecord& awaited) {
  edit.record.set_held(false);
  edit.Enter(Queued());
  if (!edit.job.spec().model().has_job()) return;
  Borrow(edit, awaited,
         CheckpointUpTo(edit.store, awaited, INT32_MAX)
             .value_or(StoredCheckpoint())
             .checkpoint.path());
  edit.record.mutable_origin()->set_is_model(true);
}

}  // namespace ballast
