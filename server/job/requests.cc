// Lifecycle: what users ask of a job.
#include <algorithm>

#include "common/base/status.h"
#include "common/base/units.h"
#include "common/job/abilities.h"
#include "common/job/command_job.h"
#include "common/job/spec.h"
#include "common/storage/fence.h"
#include "google/protobuf/util/message_differencer.h"
#include "server/job/lifecycle.h"

namespace ballast {
namespace {

using google::protobuf::util::MessageDifferencer;
using v1::Job;

absl::Status NotNow(const Job& job, std::string_view consequence) {
  return absl::FailedPreconditionError(
      absl::StrCat(job.id(), " is ", Job::State_Name(job.state()), ", so ", consequence, "."));
}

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
    // A job from before this field has none.
    if (part.training().kernels() == "auto") part.mutable_training()->clear_kernels();
    return part;
  };
  return !MessageDifferencer::Equals(shape(before), shape(after));
}

bool NamesLayout(const v1::ResumeJobRequest& request) {
  return std::ranges::any_of(request.set_fields(), [](const std::string& field) {
    return field == "training.micro_batch_size" || field == "training.recompute_activations" ||
           field == "training.sharding";
  });
}

}  // namespace

void Lifecycle::Submit() {
  *job_.mutable_create_time() = *record_.mutable_queue_time() = ToProto(now_);
  SetState(Job::QUEUED, "Waiting for its turn.");
  Note(v1::Event::STATE_CHANGED, absl::StrCat("Submitted by ", job_.user(), "."));
}

absl::Status Lifecycle::Pause() {
  if (job_.state() == Job::PAUSED) return absl::OkStatus();
  if (IsStopped(job_.state())) return NotNow(job_, "it cannot be paused");
  const Job::State stopping = record_.running().stop_state();
  if (record_.running().order() == v1::Task::KILL || stopping == Job::CANCELLED ||
      stopping == Job::FAILED) {
    return absl::FailedPreconditionError(absl::StrCat(job_.id(), " is about to end."));
  }
  Ask(Job::PAUSED, v1::Task::STOP, absl::StrCat(Halting(), ", to pause."), "It was paused.");
  return absl::OkStatus();
}

absl::Status Lifecycle::Cancel() {
  if (job_.state() == Job::CANCELLED) return absl::OkStatus();
  if (job_.has_end_time()) return NotNow(job_, "it cannot be cancelled");
  Ask(Job::CANCELLED, v1::Task::KILL, "Cancelling.",
      !HasSteps(job_) ? "It was cancelled."
                      : absl::StrCat("It was cancelled at step ", job_.step(), "."));
  return absl::OkStatus();
}

void Lifecycle::Ask(Job::State state, v1::Task::Order order, const std::string& meanwhile,
                    const std::string& reason) {
  if (!record_.has_running()) {
    Stop(state, reason);
  } else if (record_.running().kind() == Running::RESCUE) {
    record_.mutable_running()->set_stop_state(state);
    record_.mutable_running()->set_stop_reason(reason);
  } else {
    Order(order, meanwhile);
  }
}

absl::Status Lifecycle::Resume(const v1::ResumeJobRequest& request) {
  v1::JobSpec spec = request.has_spec() ? request.spec() : job_.spec();
  if (!IsStopped(job_.state())) return NotNow(job_, "there is nothing to resume");
  if (!record_.closed_reason().empty())
    return absl::FailedPreconditionError(record_.closed_reason());
  RETURN_IF_ERROR(CompleteSpec(spec));
  RETURN_IF_ERROR(CheckResumable(job_.spec(), spec));
  const std::optional<StoredCheckpoint> newest = NewestCheckpoint();
  if (!newest && !store_.ListCheckpoints(job_.id()).empty()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "Every checkpoint of ", job_.id(), " is damaged. Submit a new job to start over."));
  }
  if (!AbilitiesOf(spec).has_fixed_inputs) {
    if (job_.state() == Job::SUCCEEDED && MessageDifferencer::Equals(job_.spec(), spec)) {
      return NotNow(job_, "it goes on only if its command or another field is changed");
    }
    record_.set_plan_outdated(true);  // Its files are not frozen, so they are looked for again.
  } else if (newest) {
    const int64_t rows = record_.plan().train().rows();
    RETURN_IF_ERROR(CheckLength(spec, rows, newest->state));
    if (job_.state() == Job::SUCCEEDED && IsFinished(spec, rows, record_.state())) {
      return NotNow(job_, "it goes on only if training.steps or training.epochs is raised");
    }
  }

  // The validation files are the only part of `data` that may differ.
  if (record_.has_plan() && !MessageDifferencer::Equals(job_.spec().data(), spec.data())) {
    record_.set_plan_outdated(true);
  }
  if (std::ranges::count(request.set_fields(), "checkpoint.snapshots") > 0) {
    record_.mutable_layout()->clear_snapshots_off();
  }
  if (NeedsNewLayout(job_.spec(), spec) || NamesLayout(request)) {
    const bool same_device = job_.spec().resources().device() == spec.resources().device();
    const std::string device = same_device ? record_.layout().device() : "";
    record_.clear_layout();
    record_.mutable_layout()->set_device(device);
  }
  // A job that was only interrupted goes on as it was, whichever shell resumes it.
  if (request.has_environment() && (job_.state() == Job::FAILED || !record_.has_environment())) {
    TakeEnvironment(request.environment());
  }
  job_.set_name(spec.name());
  *job_.mutable_spec() = std::move(spec);
  Rewind();
  record_.set_fruitless_restarts(0);
  record_.clear_storage_waits();
  record_.clear_awaits_storage();
  record_.clear_avoided_node();
  // What is left of a back-off is forgiven, but an attempt that was fenced needs its time to die.
  if (FromProto(record_.not_before()) > now_ + kFenceDelay || !can().shares_files) {
    record_.clear_not_before();
  }
  *record_.mutable_queue_time() = ToProto(now_);
  SetState(Job::QUEUED, "Waiting for its turn.");
  Note(v1::Event::STATE_CHANGED, !can().resumes && !newest
                                     ? "Resumed."
                                     : absl::StrCat("Resumed from step ", job_.step(), "."));
  return absl::OkStatus();
}

absl::Status Lifecycle::DropFiles() {
  if (!IsStopped(job_.state())) return NotNow(job_, "it must be cancelled before it is deleted");
  record_.set_closed_reason(
      absl::StrCat("The files of ", job_.id(), " were deleted, so it cannot be resumed."));
  DropCheckpoints([](const v1::Checkpoint&) { return true; });
  record_.clear_discarded();
  record_.clear_environment();
  if (job_.state() == Job::PAUSED) SetState(Job::CANCELLED, "Its files were deleted.");
  Note(v1::Event::STATE_CHANGED, "Its checkpoints and logs were deleted.");
  return absl::OkStatus();
}

void Lifecycle::TakeEnvironment(const v1::Environment& environment) {
  Environment kept = FromProto(environment);
  std::erase_if(kept, [&](const auto& entry) {
    return can().runs_user_code ? entry.first == "BALLAST_TOKEN" : !IsHubSetting(entry.first);
  });
  *record_.mutable_environment() = ToProto(kept);
}

}  // namespace ballast
