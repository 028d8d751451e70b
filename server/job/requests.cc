#include "server/job/requests.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/proto_json.h"
#include "common/base/status.h"
#include "common/base/units.h"
#include "common/job/command_job.h"
#include "common/job/run_length.h"
#include "common/job/schedule.h"
#include "common/job/spec.h"
#include "common/job/spec_fields.h"
#include "common/storage/fence.h"
#include "google/protobuf/util/message_differencer.h"
#include "server/job/checkpoints.h"
#include "server/job/forks.h"
#include "server/job/orders.h"
#include "server/job/progress.h"
#include "server/job/replay.h"

namespace ballast {
namespace {

using google::protobuf::util::MessageDifferencer;
using v1::Job;

bool NamesLayout(const v1::ResumeJobRequest& request) {
  return std::ranges::any_of(request.set_fields(), [](const std::string& field) {
    return field == "training.micro_batch_size" || field == "training.recompute_activations" ||
           field == "training.sharding" || field == "training.offload";
  });
}

}  // namespace

void SubmitJob(JobEdit& edit) {
  *edit.job.mutable_create_time() = *edit.record.mutable_queue_time() = ToProto(edit.now);
  edit.record.set_held(edit.job.spec().has_after());
  edit.Enter(Queued());
  edit.Note(v1::Event::STATE_CHANGED, absl::StrCat("Submitted by ", edit.job.user(), "."));
}

absl::Status PauseJob(JobEdit& edit) {
  ASSIGN_OR_RETURN(const std::optional<Transition> stop, OnPause(edit.record));
  if (stop) AskToEnd(edit, *stop);
  return absl::OkStatus();
}

absl::Status CancelJob(JobEdit& edit) {
  ASSIGN_OR_RETURN(const std::optional<Transition> stop, OnCancel(edit.record));
  if (stop) AskToEnd(edit, *stop);
  return absl::OkStatus();
}

absl::Status ResumeJob(JobEdit& edit, const v1::ResumeJobRequest& request) {
  v1::JobSpec spec = request.has_spec() ? request.spec() : edit.job.spec();
  if (!IsStopped(edit.job.state())) return NotNow(edit.job, "there is nothing to resume");
  if (!edit.record.closed_reason().empty())
    return absl::FailedPreconditionError(edit.record.closed_reason());
  RETURN_IF_ERROR(CompleteSpec(spec));
  RETURN_IF_ERROR(CheckResumable(edit.job.spec(), spec));
  if (edit.record.held()) RETURN_IF_ERROR(ResolveAfter(edit.store, spec));
  const std::optional<StoredCheckpoint> newest = NewestCheckpoint(edit);
  if (!newest && !edit.store.ListCheckpoints(edit.job.id()).empty()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "Every checkpoint of ", edit.job.id(), " is damaged. Submit a new job to start over."));
  }
  if (!AbilitiesOf(spec).has_fixed_inputs) {
    if (edit.job.state() == Job::SUCCEEDED && MessageDifferencer::Equals(edit.job.spec(), spec)) {
      return NotNow(edit.job, "it goes on only if its command or another field is changed");
    }
    edit.record.set_plan_outdated(true);  // Its files are not frozen, so they are looked for again.
  } else if (newest) {
    const int64_t rows = edit.record.plan().train().rows();
    RETURN_IF_ERROR(CheckLength(spec, rows, newest->state));
    if (edit.job.state() == Job::SUCCEEDED && IsFinished(spec, rows, edit.record.state())) {
      return NotNow(edit.job,
                    StopsEarly(spec, edit.record.state())
                        ? "it goes on only if training.early_stopping.patience is raised"
                        : "it goes on only if training.steps or training.epochs is raised");
    }
  }

  if (NeedsNewPlan(edit.record, spec)) edit.record.set_plan_outdated(true);
  v1::Layout& layout = OwnLayout(edit.record);
  if (std::ranges::count(request.set_fields(), "checkpoint.snapshots") > 0)
    layout.clear_snapshots_off();
  if (NeedsNewLayout(edit.job.spec(), spec) || NamesLayout(request)) {
    const bool same_device = edit.job.spec().resources().device() == spec.resources().device();
    const std::string device = same_device ? layout.device() : "";
    layout.Clear();
    layout.set_device(device);
  }
  // Its user takes it out of the race.
  if (edit.job.state() != Job::PAUSED || HasReachedPauseStep(edit.record))
    edit.record.clear_pause_divisor();
  // A job that was only interrupted goes on as it was, whichever shell resumes it.
  if (request.has_environment() &&
      (edit.job.state() == Job::FAILED || !edit.record.has_environment())) {
    TakeEnvironment(edit, request.environment());
  }
  edit.job.set_name(spec.name());
  const v1::JobSpec before = std::exchange(*edit.job.mutable_spec(), std::move(spec));
  TakeUploads(edit, request.uploads());
  if (edit.record.plan_outdated()) edit.record.clear_plan_unshared();
  Rewind(edit);
  // A fork that is changed stops following its parent, but not before the step that it was made at.
  const int step =
      std::max(edit.job.step(), edit.job.lineage().empty() ? 0 : edit.job.lineage(0).step());
  if (!MessageDifferencer::Equals(StepSettingsOf(before), StepSettingsOf(edit.job.spec())) &&
      step < edit.record.replay_until()) {
    edit.record.set_replay_until(step);
    edit.record.clear_expected_step();
  }
  NoteChanges(edit, before, step, edit.record.plan().train().rows());
  edit.record.set_fruitless_restarts(0);
  edit.record.clear_storage_waits();
  edit.record.clear_awaits_storage();
  edit.record.clear_avoided_node();
  // What is left of a back-off is forgiven, but an attempt that was fenced needs its time to die.
  if (FromProto(edit.record.not_before()) > edit.now + kFenceDelay || !edit.can().shares_files) {
    edit.record.clear_not_before();
  }
  *edit.record.mutable_queue_time() = ToProto(edit.now);
  edit.Enter(Queued());
  edit.Note(v1::Event::STATE_CHANGED,
            !edit.can().resumes && !newest
                ? "Resumed."
                : absl::StrCat("Resumed from step ", edit.job.step(), "."));
  return absl::OkStatus();
}

absl::Status LabelJob(JobEdit& edit, const v1::LabelJobRequest& request) {
  v1::JobSpec spec = edit.job.spec();
  for (const std::string& name : request.remove()) spec.mutable_labels()->erase(name);
  for (const auto& [name, value] : request.set()) (*spec.mutable_labels())[name] = value;
  RETURN_IF_ERROR(CompleteSpec(spec));
  *edit.job.mutable_spec()->mutable_labels() = spec.labels();
  return absl::OkStatus();
}

absl::Status DropFiles(JobEdit& edit) {
  if (!IsStopped(edit.job.state()))
    return NotNow(edit.job, "it must be cancelled before it is deleted");
  edit.record.set_closed_reason(
      absl::StrCat("The files of ", edit.job.id(), " were deleted, so it cannot be resumed."));
  DropCheckpoints(edit, [](const v1::Checkpoint&) { return true; });
  edit.record.clear_discarded();
  edit.record.clear_environment();
  edit.record.clear_origin();
  edit.effects.untidy_jobs.insert(edit.job.id());
  if (edit.job.state() == Job::PAUSED)
    edit.Enter({.state = Job::CANCELLED, .reason = "Its files were deleted."});
  edit.Note(v1::Event::STATE_CHANGED, "Its checkpoints and logs were deleted.");
  return absl::OkStatus();
}

bool NeedsNewPlan(const v1::JobRecord& record, const v1::JobSpec& spec) {
  if (!record.has_plan() && !record.has_origin()) return false;
  const v1::JobSpec& before = record.job().spec();
  const v1::Plan& plan = record.has_plan() ? record.plan() : record.origin().plan();
  const std::string& engine = spec.training().engine();
  // The validation files are the only part of `data` that may differ.
  return !MessageDifferencer::Equals(before.data(), spec.data()) ||
         !std::ranges::equal(before.training().samples(), spec.training().samples()) ||
         (engine != "auto" && engine != EngineOf(plan.model()));
}

void NoteChanges(JobEdit& edit, v1::JobSpec before, int step, int64_t rows) {
  constexpr int kMostKept = 100;
  constexpr size_t kLongestValue = 500;
  v1::JobSpec after = edit.job.spec();
  HideSecrets(before);
  HideSecrets(after);
  std::vector<std::string> lines;
  for (v1::Change& change : ChangesBetween(before, after)) {
    if (change.field().starts_with("labels.")) continue;
    change.set_step(step);
    for (std::string* value : {change.mutable_before(), change.mutable_after()})
      *value = AsUtf8(value->substr(0, kLongestValue));
    lines.push_back(DescribeChange(*edit.job.add_changes() = change));
  }
  edit.job.mutable_changes()->DeleteSubrange(0, std::max(0, edit.job.changes_size() - kMostKept));
  if (lines.empty()) return;
  v1::Event event;
  event.set_kind(v1::Event::SETTINGS_CHANGED);
  event.set_step(step);
  event.set_message(absl::StrCat("After step ", step, ": ", absl::StrJoin(lines, "; "), "."));
  if (rows > 0 && step > 0) {
    const auto rate = [&](const v1::JobSpec& spec, int done) {
      return LearningRate(spec.optimizer(), done, TotalSteps(spec, rows, {}));
    };
    if (rate(before, step - 1) != rate(after, step - 1)) {
      absl::StrAppendFormat(event.mutable_message(), " The learning rate goes from %.3g to %.3g.",
                            rate(before, step - 1), rate(after, step));
    }
  }
  edit.Note(std::move(event));
}

void TakeUploads(JobEdit& edit, const Uploads& uploads) {
  v1::JobSpec spec = edit.job.spec();
  Uploads kept;
  for (const InputField& field : InputFieldsOf(spec)) {
    const v1::Upload* upload = UploadOf(uploads, *field.path);
    if (upload == nullptr) upload = UploadOf(edit.record.uploads(), *field.path);
    if (upload != nullptr && UploadOf(kept, *field.path) == nullptr) *kept.Add() = *upload;
  }
  edit.record.mutable_uploads()->Swap(&kept);
}

void TakeEnvironment(JobEdit& edit, const v1::Environment& environment) {
  Environment kept = FromProto(environment);
  std::erase_if(kept, [&](const auto& entry) {
    return edit.can().runs_user_code ? entry.first == "BALLAST_TOKEN"
                                     : !IsHubSetting(entry.first) && !IsTrackerSetting(entry.first);
  });
  *edit.record.mutable_environment() = ToProto(kept);
}

}  // namespace ballast
