#include "server/job/requests.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/base/units.h"
#include "common/job/command_job.h"
#include "common/job/spec.h"
#include "common/storage/fence.h"
#include "google/protobuf/util/message_differencer.h"
#include "server/job/checkpoints.h"
#include "server/job/orders.h"
#include "server/job/progress.h"

namespace ballast {
namespace {

using google::protobuf::util::MessageDifferencer;
using v1::Job;

// Otherwise the layout is kept, since another would round differently.
bool NeedsNewLayout(const v1::JobSpec& before, const v1::JobSpec& after) {
  const auto shape = [](const v1::JobSpec& spec) {
    v1::JobSpec part;
    *part.mutable_resources() = spec.resources();
    part.mutable_resources()->clear_min_ranks();
    *part.mutable_training() = spec.training();
    part.mutable_training()->clear_steps();
    part.mutable_training()->clear_epochs();
    part.mutable_training()->clear_evaluate_every();
    // A job from before these fields has none.
    if (part.training().kernels() == "auto") part.mutable_training()->clear_kernels();
    if (part.training().engine() == "auto") part.mutable_training()->clear_engine();
    if (part.training().offload() == "auto") part.mutable_training()->clear_offload();
    return part;
  };
  return !MessageDifferencer::Equals(shape(before), shape(after));
}

bool NamesLayout(const v1::ResumeJobRequest& request) {
  return std::ranges::any_of(request.set_fields(), [](const std::string& field) {
    return field == "training.micro_batch_size" || field == "training.recompute_activations" ||
           field == "training.sharding" || field == "training.offload";
  });
}

}  // namespace

void SubmitJob(JobEdit& edit) {
  *edit.job.mutable_create_time() = *edit.record.mutable_queue_time() = ToProto(edit.now);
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
      return NotNow(edit.job, "it goes on only if training.steps or training.epochs is raised");
    }
  }

  // The validation files are the only part of `data` that may differ.
  if (edit.record.has_plan() && !MessageDifferencer::Equals(edit.job.spec().data(), spec.data())) {
    edit.record.set_plan_outdated(true);
  }
  const std::string& engine = spec.training().engine();
  if (edit.record.has_plan() && engine != "auto" &&
      engine != EngineOf(edit.record.plan().model())) {
    edit.record.set_plan_outdated(true);
  }
  if (std::ranges::count(request.set_fields(), "checkpoint.snapshots") > 0) {
    edit.record.mutable_layout()->clear_snapshots_off();
  }
  if (NeedsNewLayout(edit.job.spec(), spec) || NamesLayout(request)) {
    const bool same_device = edit.job.spec().resources().device() == spec.resources().device();
    const std::string device = same_device ? edit.record.layout().device() : "";
    edit.record.clear_layout();
    edit.record.mutable_layout()->set_device(device);
  }
  // A job that was only interrupted goes on as it was, whichever shell resumes it.
  if (request.has_environment() &&
      (edit.job.state() == Job::FAILED || !edit.record.has_environment())) {
    TakeEnvironment(edit, request.environment());
  }
  edit.job.set_name(spec.name());
  *edit.job.mutable_spec() = std::move(spec);
  TakeUploads(edit, request.uploads());
  if (edit.record.plan_outdated()) edit.record.clear_plan_unshared();
  Rewind(edit);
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

absl::Status DropFiles(JobEdit& edit) {
  if (!IsStopped(edit.job.state()))
    return NotNow(edit.job, "it must be cancelled before it is deleted");
  edit.record.set_closed_reason(
      absl::StrCat("The files of ", edit.job.id(), " were deleted, so it cannot be resumed."));
  DropCheckpoints(edit, [](const v1::Checkpoint&) { return true; });
  edit.record.clear_discarded();
  edit.record.clear_environment();
  if (edit.job.state() == Job::PAUSED)
    edit.Enter({.state = Job::CANCELLED, .reason = "Its files were deleted."});
  edit.Note(v1::Event::STATE_CHANGED, "Its checkpoints and logs were deleted.");
  return absl::OkStatus();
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
    return edit.can().runs_user_code ? entry.first == "BALLAST_TOKEN" : !IsHubSetting(entry.first);
  });
  *edit.record.mutable_environment() = ToProto(kept);
}

}  // namespace ballast
