#include "server/job/states.h"

#include "common/base/units.h"
#include "common/ipc/process.h"
#include "common/job/abilities.h"
#include "common/job/records.h"

namespace ballast {
namespace {

using v1::Job;

template <typename... Parts>
Transition To(Job::State state, const Parts&... parts) {
  return {.state = state, .reason = absl::StrCat(parts...)};
}

}  // namespace

bool IsBackingOff(const v1::JobRecord& record, absl::Time now) {
  return record.has_not_before() && now < FromProto(record.not_before());
}

Stage StageOf(const v1::JobRecord& record, absl::Time now) {
  const Running& running = record.running();
  if (IsStopped(record.job().state())) return Stage::kStopped;
  if (running.kind() == Running::PREPARATION) return Stage::kPreparing;
  if (running.kind() == Running::ATTEMPT) return Stage::kTraining;
  if (running.stop_state() != Job::STATE_UNSPECIFIED) return Stage::kSavingToStop;
  if (record.has_pause_reason()) return Stage::kPausing;
  if (record.held()) return Stage::kHeld;
  if (record.awaits_storage() || (record.storage_waits() > 0 && IsBackingOff(record, now))) {
    return Stage::kAwaitingStorage;
  }
  return record.has_plan() && !record.plan_outdated() ? Stage::kAwaitingSlots
                                                      : Stage::kAwaitingPreparation;
}

absl::Status NotNow(const Job& job, std::string_view consequence) {
  return absl::FailedPreconditionError(
      absl::StrCat(job.id(), " is ", Job::State_Name(job.state()), ", so ", consequence, "."));
}

absl::StatusOr<std::optional<Transition>> OnPause(const v1::JobRecord& record) {
  const Job& job = record.job();
  if (job.state() == Job::PAUSED) return std::nullopt;
  if (IsStopped(job.state())) return NotNow(job, "it cannot be paused");
  const Job::State stopping = record.running().stop_state();
  if (record.running().order() == v1::Task::KILL || stopping == Job::CANCELLED ||
      stopping == Job::FAILED) {
    return absl::FailedPreconditionError(absl::StrCat(job.id(), " is about to end."));
  }
  return To(Job::PAUSED, "It was paused.");
}

absl::StatusOr<std::optional<Transition>> OnCancel(const v1::JobRecord& record) {
  const Job& job = record.job();
  if (job.state() == Job::CANCELLED) return std::nullopt;
  if (job.has_end_time()) return NotNow(job, "it cannot be cancelled");
  return To(Job::CANCELLED, "It was cancelled",
            HasSteps(job) ? absl::StrCat(" at step ", job.step()) : "", ".");
}

PreparationEnd AfterPreparation(const v1::JobRecord& record) {
  const Running& running = record.running();
  const auto& exits = running.outcome().exits();
  if (running.order() == v1::Task::KILL) {
    return {.next = To(Job::CANCELLED, "It was cancelled while it was being prepared.")};
  }
  if (running.result().has_invalid()) return {.next = To(Job::FAILED, running.result().invalid())};
  if (!exits.empty() && exits[0].has_failure()) {
    return {.next = To(Job::FAILED, "Preparation failed: ", exits[0].failure().message(), ".")};
  }
  PreparationEnd end{.next = running.order() == v1::Task::STOP
                                 ? To(Job::PAUSED, "It was paused while it was being prepared.")
                                 : Queued(),
                     .has_plan = running.result().has_plan()};
  if (end.has_plan || exits.empty() || exits[0].killed_by_agent()) return end;
  const v1::RankExit& exit = exits[0];
  end.retry = absl::StrCat("Preparation ", DescribeExit(exit.exit_code(), exit.signal()), ".",
                           exit.last_lines().empty() ? "" : " Its log ends:\n", exit.last_lines());
  if (record.fruitless_restarts() < record.job().spec().recovery().max_restarts()) return end;
  return {.next = To(Job::FAILED, end.retry)};
}

RescueEnd AfterRescue(const v1::JobRecord& record) {
  const Running& running = record.running();
  const v1::Report::Ended& ended = running.outcome();
  const std::string& unseen =
      ended.storage_unseen().empty() ? ended.job_folder_unseen() : ended.storage_unseen();
  const bool may_retry = !unseen.empty() && !running.snapshot_lost();
  if (running.stop_state() == Job::STATE_UNSPECIFIED) return {.keeps_snapshot = may_retry};
  if (!may_retry || running.stop_state() != Job::PAUSED) {
    return {.next = To(running.stop_state(), running.stop_reason())};
  }
  return {.keeps_snapshot = true,
          .next = To(Job::RECOVERING, "Waiting to save step ", running.snapshot().state().step(),
                     " before it pauses. ", unseen)};
}

Transition WithResumePoint(Transition stop, int saved_step) {
  if (stop.state == Job::SUCCEEDED || saved_step == 0) return stop;
  return To(stop.state, stop.reason, stop.reason.find('\n') == std::string::npos ? " " : "\n",
            "A resume would start from the checkpoint of step ", saved_step, ".");
}

}  // namespace ballast
