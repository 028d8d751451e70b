// Lifecycle: what follows when a job's task ends.
#include "absl/strings/str_format.h"
#include "common/base/units.h"
#include "common/checkpoint/retention.h"
#include "common/checkpoint/snapshot_slot.h"
#include "common/ipc/process.h"
#include "common/job/abilities.h"
#include "common/storage/job_folder.h"
#include "server/job/lifecycle.h"

namespace ballast {
namespace {

using v1::Attempt;
using v1::Event;
using v1::Job;

std::string Summary(const v1::JobRecord& record) {
  const Job& job = record.job();
  if (!AbilitiesOf(job.spec()).reports_steps && job.step() == 0) return "Every rank exited with 0.";
  std::string text = absl::StrCat("Trained ", Count(job.step(), "step"));
  if (record.has_last_step()) {
    absl::StrAppendFormat(&text, " to a loss of %.4f", record.last_step().loss());
  }
  text += ".";
  if (job.skipped_steps() > 0) {
    absl::StrAppend(&text, " It skipped ", Count(job.skipped_steps(), "batch"), ".");
  }
  return text;
}

// One line, unless there is a log to quote.
std::string Story(const Diagnosis& diagnosis, const RecoveryDecision& decision) {
  const v1::RankExit& exit = diagnosis.exit;
  // A rank that is killed from outside has no log to quote, and one that fails has said why.
  const bool quote = !exit.last_lines().empty() && exit.signal() != SIGKILL && !exit.has_failure();
  const std::string& traceback = exit.failure().traceback();
  return absl::StrCat(diagnosis.detail, decision.reason.empty() ? "" : " ", decision.reason,
                      traceback.empty() ? "" : "\n", traceback,
                      quote ? " Its log ends:\n" + exit.last_lines() : "");
}

}  // namespace

void Lifecycle::EndPreparation(const v1::Report::Ended& ended) {
  const Running running = Release();
  if (running.order() == v1::Task::KILL) {
    SetState(Job::CANCELLED, "It was cancelled while it was being prepared.");
    return;
  }
  if (running.result().has_invalid()) {
    SetState(Job::FAILED, running.result().invalid());
    return;
  }
  if (!ended.exits().empty() && ended.exits(0).has_failure()) {
    SetState(Job::FAILED,
             absl::StrCat("Preparation failed: ", ended.exits(0).failure().message(), "."));
    return;
  }
  if (running.result().has_plan()) {
    AdoptPlan(running.result());
  } else if (!ended.exits().empty() && !ended.exits(0).killed_by_agent()) {
    const v1::RankExit& exit = ended.exits(0);
    const std::string detail =
        absl::StrCat("Preparation ", DescribeExit(exit.exit_code(), exit.signal()), ".",
                     exit.last_lines().empty() ? "" : " Its log ends:\n", exit.last_lines());
    if (record_.fruitless_restarts() >= job_.spec().recovery().max_restarts()) {
      SetState(Job::FAILED, detail);
      return;
    }
    Note(Event::WARNING, detail);
    *record_.mutable_not_before() = ToProto(now_ + BackOff(record_.fruitless_restarts()));
    record_.set_fruitless_restarts(record_.fruitless_restarts() + 1);
  }
  if (running.order() == v1::Task::STOP) {
    SetState(Job::PAUSED, "It was paused while it was being prepared.");
  } else {
    SetState(Job::QUEUED, "Waiting for its turn.");
  }
}

void Lifecycle::AdoptPlan(const v1::PlanReport& result) {
  const v1::Plan& plan = result.plan();
  // Losses on other data cannot compete for keep_best.
  if (record_.has_plan() && !HaveSameValidation(plan, record_.plan())) {
    job_.set_validation_changed_step(NewestCheckpointStep());
    const std::vector<std::string> best = Best(Checkpoints(), job_.spec().checkpoint().keep_best());
    for (StoredCheckpoint& stored : store_.ListCheckpoints(job_.id())) {
      if (std::ranges::count(best, stored.checkpoint.path()) > 0)
        stored.checkpoint.set_pinned(true);
      stored.checkpoint.clear_validation_loss();
      store_.PutCheckpoint(job_.id(), stored);
    }
  }
  *record_.mutable_plan() = plan;
  record_.set_plan_outdated(false);
  record_.set_fruitless_restarts(0);
  job_.set_model_revision(plan.model().revision());
  if (result.has_imported()) {
    Adopt(result.imported().state());
    Commit(result.imported());
  }
  Rewind();
  if (!can().has_fixed_inputs) return;
  Note(Event::PREPARED, absl::StrCat("Prepared ", Count(plan.train().rows(), "row"), " of ",
                                     Count(plan.train().tokens(), "token"), " in all, for ",
                                     Count(job_.total_steps(), "step"), "."));
  for (const std::string& warning : plan.warnings()) Note(Event::WARNING, warning);
}

void Lifecycle::EndAttempt(Diagnosis diagnosis, const v1::Report::Ended& ended) {
  const Running running = Release();
  if (diagnosis.exit.failure().checkpoint_damaged())
    MarkDamaged(running.checkpoint(), diagnosis.detail);
  const int checkpoint_step = NewestCheckpointStep();
  if (diagnosis.cause == Attempt::COMPLETED && checkpoint_step != job_.step() && can().resumes) {
    diagnosis.cause = Attempt::CRASH;
    diagnosis.detail = "The ranks finished, but their last step was never committed.";
  }
  for (const v1::Snapshot& snapshot : ended.snapshots()) {
    // Any other belongs to a history that has been abandoned.
    const bool ours =
        snapshot.attempt() == attempt().number() || IsSameSnapshot(snapshot, running.snapshot());
    const int step = snapshot.state().step();
    if (ours && step >= checkpoint_step && step <= job_.step() &&
        step > record_.snapshot().state().step()) {
      *record_.mutable_snapshot() = snapshot;
    }
  }
  const RecoveryDecision decision = Decide(diagnosis, HistoryAfter(running), job_.spec());

  *attempt().mutable_end_time() = ToProto(now_);
  attempt().set_cause(diagnosis.cause);
  if (diagnosis.culprit_rank) attempt().set_culprit_rank(*diagnosis.culprit_rank);
  attempt().set_detail(diagnosis.detail);
  attempt().set_phase(diagnosis.exit.phase());
  const std::string& traceback = diagnosis.exit.failure().traceback();
  attempt().set_last_lines(traceback.empty() ? diagnosis.exit.last_lines() : traceback);
  attempt().set_action(decision.reason);
  store_.RecordAttempt(job_.id(), attempt());
  Note(Event::ATTEMPT_ENDED,
       absl::StrCat("Attempt ", attempt().number(), " ended (",
                    Attempt::Cause_Name(diagnosis.cause), "). ", Story(diagnosis, decision)));
  // If it never began to train, its time so far is owed to the fault before it.
  if (record_.failed_attempt() != 0) ChargeUntil(now_);
  record_.set_failed_attempt(attempt().number());
  CarryOut(decision, diagnosis);
}

JobHistory Lifecycle::HistoryAfter(const Running& running) {
  JobHistory history{.step = job_.step(),
                     .fruitless_restarts = record_.fruitless_restarts(),
                     .rollbacks = record_.batches_to_skip_size(),
                     .pause_wanted = running.order() == v1::Task::STOP,
                     .sizing = running.sizing(),
                     .started = running.started(),
                     .layout = record_.layout()};
  for (const StoredCheckpoint& stored : store_.ListCheckpoints(job_.id())) {
    if (stored.checkpoint.state() == v1::Checkpoint::COMMITTED) {
      history.checkpoint_steps.push_back(stored.checkpoint.step());
    }
  }
  if (record_.has_snapshot()) history.snapshot_step = record_.snapshot().state().step();
  return history;
}

void Lifecycle::CarryOut(const RecoveryDecision& decision, const Diagnosis& diagnosis) {
  if (decision.layout) *record_.mutable_layout() = *decision.layout;
  if (decision.rollback_step) {
    record_.add_batches_to_skip(diagnosis.exit.failure().batch());
    record_.set_rolling_back(true);
    DropSnapshot();
    DropCheckpoints(
        [&](const v1::Checkpoint& each) { return each.step() > *decision.rollback_step; });
  }
  if (diagnosis.exit.failure().storage_away()) AwaitStorage();
  if (IsStopped(decision.next)) {
    Stop(decision.next,
         decision.next == Job::SUCCEEDED ? Summary(record_) : Story(diagnosis, decision));
    return;
  }
  SetState(decision.next, Story(diagnosis, decision));
  // Waiting costs no restart. The snapshot stays, since it could not be saved just now.
  if (diagnosis.exit.failure().storage_away() || diagnosis.node_set_aside) return;
  // A job that may wait long, or that gives its slots up, keeps no snapshot.
  if (decision.next == Job::QUEUED || record_.layout().snapshots_off()) SaveSnapshot();
  if (diagnosis.cause == Attempt::RESIZED) record_.set_claims_slots(true);
  if (decision.next == Job::QUEUED) return;

  job_.set_restarts(job_.restarts() + 1);
  ++(*record_.mutable_restarts_by_cause())[Attempt::Cause_Name(diagnosis.cause)];
  if (!decision.layout) record_.set_fruitless_restarts(record_.fruitless_restarts() + 1);
  *record_.mutable_not_before() = ToProto(now_ + decision.delay);
  if (!record_.has_fault_time()) *record_.mutable_fault_time() = ToProto(now_);
  if (now_ - FromProto(record_.restart_loop_time()) < kRestartLoopWindow) return;
  if (const std::optional<std::string> warning = FindRestartLoop(job_, now_)) {
    *record_.mutable_restart_loop_time() = ToProto(now_);
    Note(Event::RESTART_LOOP, *warning);
  }
}

void Lifecycle::AwaitStorage() {
  record_.set_unsearched(true);
  record_.set_storage_waits(record_.storage_waits() + 1);
  *record_.mutable_not_before() = ToProto(now_ + StorageBackOff(record_.storage_waits()));
}

void Lifecycle::EndRescue(const v1::Report::Ended& ended) {
  const Running running = Release();
  const std::string& unseen =
      ended.storage_unseen().empty() ? ended.job_folder_unseen() : ended.storage_unseen();
  const bool may_retry = !unseen.empty() && !running.snapshot_lost();
  const bool pauses = running.stop_state() == Job::PAUSED;
  if (may_retry && (pauses || running.stop_state() == Job::STATE_UNSPECIFIED)) {
    *record_.mutable_snapshot() = running.snapshot();
    if (!pauses) return;
    record_.set_pause_reason(running.stop_reason());
    SetState(Job::RECOVERING,
             absl::StrCat("Waiting to save step ", running.snapshot().state().step(),
                          " before it pauses. ", unseen));
  } else if (running.stop_state() != Job::STATE_UNSPECIFIED) {
    Stop(running.stop_state(), running.stop_reason());
  }
}

void Lifecycle::Stop(Job::State state, const std::string& reason) {
  if (state == Job::PAUSED && record_.unsearched() && job_.step() != NewestCheckpointStep()) {
    record_.set_pause_reason(reason);
    SetState(Job::RECOVERING, "Looking for its newest checkpoint, before it pauses.");
    return;
  }
  record_.clear_pause_reason();
  SaveSnapshot();
  if (record_.has_running()) {
    record_.mutable_running()->set_stop_state(state);
    record_.mutable_running()->set_stop_reason(reason);
    job_.set_state_reason(absl::StrCat("Saving step ", record_.running().snapshot().state().step(),
                                       " before it stops."));
    return;
  }
  if (state == Job::PAUSED) {
    Rewind();
    // With the later rows gone, a lost node's late rescue would leave a hole in the history.
    if (!record_.unsearched()) record_.set_attempt_task(record_.tasks_issued());
  }
  const int saved = NewestCheckpointStep();
  std::string advice;
  if (state != Job::SUCCEEDED && saved > 0) {
    advice = absl::StrCat(reason.find('\n') == std::string::npos ? " " : "\n",
                          "A resume would start from the checkpoint of step ", saved, ".");
  }
  SetState(state, reason + advice);
}

void Lifecycle::MarkDamaged(const std::string& path, const std::string& why) {
  for (StoredCheckpoint& stored : store_.ListCheckpoints(job_.id())) {
    if (stored.checkpoint.path() != path) continue;
    stored.checkpoint.set_state(v1::Checkpoint::DAMAGED);
    store_.PutCheckpoint(job_.id(), stored);
    Note(Event::CHECKPOINT_DAMAGED,
         absl::StrCat("The checkpoint of step ", stored.checkpoint.step(), " is damaged: ", why));
  }
}

}  // namespace ballast
