#include "server/job/attempt_end.h"

#include <csignal>

#include "absl/strings/str_format.h"
#include "common/base/units.h"
#include "common/checkpoint/snapshot_slot.h"
#include "common/job/results.h"
#include "common/job/run_length.h"
#include "server/job/checkpoints.h"
#include "server/job/holders.h"
#include "server/job/orders.h"
#include "server/job/progress.h"
#include "server/recovery/policy.h"

namespace ballast {
namespace {

using v1::Attempt;
using v1::Event;
using v1::Job;

std::string Summary(const v1::JobRecord& record) {
  const Job& job = record.job();
  if (!AbilitiesOf(job.spec()).reports_steps && job.step() == 0) return "Every rank exited with 0.";
  std::string text = absl::StrCat("Trained ", Count(job.step(), "step"));
  if (const std::string results = DescribeResults(job.results()); !results.empty())
    text += ": " + results;
  text += ".";
  if (StopsEarly(job.spec(), record.state())) {
    absl::StrAppend(&text, " It stopped early, after ",
                    Count(record.state().evaluations_without_gain(), "evaluation"),
                    " with no gain.");
  }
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

JobHistory HistoryAfter(JobEdit& edit, const Running& running) {
  JobHistory history{.step = edit.job.step(),
                     .fruitless_restarts = edit.record.fruitless_restarts(),
                     .rollbacks = edit.record.batches_to_skip_size(),
                     .pause_wanted = running.order() == v1::Task::STOP,
                     .snapshots = edit.attempt().snapshots() || running.sizing().snapshots(),
                     .sizing = running.sizing(),
                     .started = running.started(),
                     .layout = edit.record.layout()};
  for (const StoredCheckpoint& stored : edit.store.ListCheckpoints(edit.job.id())) {
    if (stored.checkpoint.state() == v1::Checkpoint::COMMITTED) {
      history.checkpoint_steps.push_back(stored.checkpoint.step());
    }
  }
  history.attempt_took = edit.now - FromProto(edit.attempt().start_time());
  if (edit.job.attempts_size() > 1)
    history.attempt_before = edit.job.attempts(edit.job.attempts_size() - 2);
  history.lost_a_node = !running.lost_node().empty();
  if (edit.record.has_snapshot()) history.snapshot_step = edit.record.snapshot().state().step();
  return history;
}

// The newest that every rank has in its slots, unless the nodes have a newer one between them.
void ChooseSnapshot(JobEdit& edit, const Running& running, int checkpoint_step) {
  const auto is_better = [&](const v1::Snapshot& snapshot) {
    // Any other belongs to a history that has been abandoned.
    const bool ours = snapshot.attempt() == edit.attempt().number() ||
                      IsSameSnapshot(snapshot, running.snapshot());
    const int step = snapshot.state().step();
    return ours && step >= checkpoint_step && step <= edit.job.step() &&
           step > edit.record.snapshot().state().step();
  };
  for (const v1::Snapshot& snapshot : running.outcome().snapshots()) {
    if (is_better(snapshot)) *edit.record.mutable_snapshot() = snapshot;
  }
  for (const v1::HeldSnapshot& held : edit.record.holders()) {
    if (running.outcome().snapshot_unreachable()) break;
    if (!is_better(held.snapshot()) || !IsWhollyHeld(edit.record, held.snapshot())) continue;
    *edit.record.mutable_snapshot() = held.snapshot();
    edit.record.set_snapshot_scattered(true);
  }
  KeepHoldersOf(edit, edit.record.has_snapshot() ? &edit.record.snapshot() : nullptr);
}

// Rank 0's node may have died with rows that the server lacks, and that came with its copies.
void TakeRelayedRows(JobEdit& edit) {
  const Running running = edit.record.running();
  const int known = edit.job.step();
  if (!edit.can().reports_steps && !running.has_started()) return;
  for (const v1::RankReport& report : running.outcome().relayed()) {
    if (report.has_event() && report.event().step() > known) edit.Note(report.event());
    if (!report.has_progress()) continue;
    const int before = report.progress().state().step() - (report.progress().has_step() ? 1 : 0);
    if (before > edit.job.step() && edit.can().reports_steps) break;
    if (before >= edit.job.step()) RecordProgress(edit, report.progress());
  }
}

void CarryOut(JobEdit& edit, const RecoveryDecision& decision, const Diagnosis& diagnosis) {
  if (decision.layout) *edit.record.mutable_layout() = *decision.layout;
  if (decision.rollback_step) {
    edit.record.add_batches_to_skip(diagnosis.exit.failure().batch());
    edit.record.set_rolling_back(true);
    DropSnapshot(edit);
    DropCheckpoints(
        edit, [&](const v1::Checkpoint& each) { return each.step() > *decision.rollback_step; });
  }
  if (diagnosis.exit.failure().storage_away()) AwaitStorage(edit);
  if (IsStopped(decision.next)) {
    StopJob(edit, {.state = decision.next,
                   .reason = decision.next == Job::SUCCEEDED ? Summary(edit.record)
                                                             : Story(diagnosis, decision)});
    return;
  }
  edit.Enter({.state = decision.next, .reason = Story(diagnosis, decision)});
  // Waiting costs no restart. The snapshot stays, since it could not be saved just now.
  if (diagnosis.exit.failure().storage_away() || diagnosis.node_set_aside) return;
  // A job that may wait long, or that gives its slots up, keeps no snapshot.
  if (decision.next == Job::QUEUED || edit.record.layout().snapshots_off()) SaveSnapshot(edit);
  if (diagnosis.cause == Attempt::RESIZED || diagnosis.cause == Attempt::REACHED_STEP)
    edit.record.set_claims_slots(true);
  if (decision.next == Job::QUEUED) return;

  edit.job.set_restarts(edit.job.restarts() + 1);
  ++(*edit.record.mutable_restarts_by_cause())[Attempt::Cause_Name(diagnosis.cause)];
  if (!decision.layout) edit.record.set_fruitless_restarts(edit.record.fruitless_restarts() + 1);
  *edit.record.mutable_not_before() = ToProto(edit.now + decision.delay);
  if (!edit.record.has_fault_time()) *edit.record.mutable_fault_time() = ToProto(edit.now);
  if (edit.now - FromProto(edit.record.restart_loop_time()) < kRestartLoopWindow) return;
  if (const std::optional<std::string> warning = FindRestartLoop(edit.job, edit.now)) {
    *edit.record.mutable_restart_loop_time() = ToProto(edit.now);
    edit.Note(Event::RESTART_LOOP, *warning);
  }
}

}  // namespace

void EndAttempt(JobEdit& edit) {
  if (!edit.record.running().lost_node().empty()) TakeRelayedRows(edit);
  Diagnosis diagnosis = DiagnoseAttempt(edit.record);
  if (!diagnosis.faulty_node.empty()) edit.effects.faulty_nodes.push_back(diagnosis.faulty_node);
  const Running running = ReleaseTask(edit);
  if (diagnosis.exit.failure().checkpoint_damaged())
    MarkDamaged(edit, running.checkpoint(), diagnosis.detail);
  const int checkpoint_step = NewestCheckpointStep(edit);
  if (diagnosis.cause == Attempt::COMPLETED && checkpoint_step != edit.job.step() &&
      edit.can().resumes) {
    diagnosis.cause = Attempt::CRASH;
    diagnosis.detail = "The ranks finished, but their last step was never committed.";
  }
  ChooseSnapshot(edit, running, checkpoint_step);
  const RecoveryDecision decision = Decide(diagnosis, HistoryAfter(edit, running), edit.job.spec());

  Attempt& attempt = edit.attempt();
  *attempt.mutable_end_time() = ToProto(edit.now);
  attempt.set_cause(diagnosis.cause);
  if (diagnosis.culprit_rank) attempt.set_culprit_rank(*diagnosis.culprit_rank);
  attempt.set_detail(diagnosis.detail);
  attempt.set_phase(diagnosis.exit.phase());
  const std::string& traceback = diagnosis.exit.failure().traceback();
  attempt.set_last_lines(traceback.empty() ? diagnosis.exit.last_lines() : traceback);
  attempt.set_action(decision.reason);
  edit.store.RecordAttempt(edit.job.id(), attempt);
  edit.Note(Event::ATTEMPT_ENDED,
            absl::StrCat("Attempt ", attempt.number(), " ended (",
                         Attempt::Cause_Name(diagnosis.cause), "). ", Story(diagnosis, decision)));
  // If it never began to train, its time so far is owed to the fault before it.
  if (edit.record.failed_attempt() != 0) ChargeUntil(edit, edit.now);
  edit.record.set_failed_attempt(attempt.number());
  CarryOut(edit, decision, diagnosis);
}

void AwaitStorage(JobEdit& edit) {
  edit.record.set_unsearched(true);
  edit.record.set_storage_waits(edit.record.storage_waits() + 1);
  *edit.record.mutable_not_before() =
      ToProto(edit.now + StorageBackOff(edit.record.storage_waits()));
}

}  // namespace ballast
