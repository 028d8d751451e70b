#include "server/job/task_end.h"

#include <algorithm>

#include "common/base/units.h"
#include "common/checkpoint/retention.h"
#include "common/checkpoint/snapshot_slot.h"
#include "common/storage/job_folder.h"
#include "server/job/attempt_end.h"
#include "server/job/checkpoints.h"
#include "server/job/holders.h"
#include "server/job/orders.h"
#include "server/job/progress.h"
#include "server/job/tasks.h"
#include "server/recovery/policy.h"

namespace ballast {
namespace {

using v1::Event;

void KeepShared(const google::protobuf::RepeatedPtrField<v1::Snapshot>& held,
                v1::Report::Ended& outcome) {
  auto& shared = *outcome.mutable_snapshots();
  const auto missing = [&](const v1::Snapshot& snapshot) {
    return std::ranges::none_of(
        held, [&](const v1::Snapshot& each) { return IsSameSnapshot(each, snapshot); });
  };
  shared.erase(std::remove_if(shared.begin(), shared.end(), missing), shared.end());
}

// Whether the other parts can go on to their own ends.
bool WentWell(Running::Kind kind, const v1::Report::Ended& ended) {
  return !ended.exits().empty() &&
         std::ranges::all_of(ended.exits(), [&](const v1::RankExit& exit) {
           return kind == Running::ATTEMPT ? exit.has_finished() || exit.signalled()
                                           : exit.exit_code() == 0 && exit.signal() == 0;
         });
}

void AdoptPlan(JobEdit& edit, const v1::PlanReport& result) {
  const v1::Plan& plan = result.plan();
  // Losses on other data cannot compete for keep_best.
  if (edit.record.has_plan() && !HaveSameValidation(plan, edit.record.plan())) {
    edit.job.set_validation_changed_step(NewestCheckpointStep(edit));
    const std::vector<std::string> best =
        Best(ListCheckpoints(edit), edit.job.spec().checkpoint().keep_best());
    for (StoredCheckpoint& stored : edit.store.ListCheckpoints(edit.job.id())) {
      if (std::ranges::count(best, stored.checkpoint.path()) > 0)
        stored.checkpoint.set_pinned(true);
      stored.checkpoint.clear_validation_loss();
      edit.store.PutCheckpoint(edit.job.id(), stored);
    }
  }
  *edit.record.mutable_plan() = plan;
  // An inherited plan was made for the parent's spec.
  if (!edit.record.has_origin() || edit.record.origin().is_model())
    edit.record.set_plan_outdated(false);
  edit.record.clear_origin();
  if (edit.record.plan_unshared()) return edit.record.clear_plan_unshared();
  edit.record.set_fruitless_restarts(0);
  edit.job.set_model_revision(plan.model().revision());
  edit.job.set_epoch_rows(plan.train().rows());
  *edit.job.mutable_dataset_revisions() = plan.dataset_revisions();
  if (result.has_imported()) {
    AdoptState(edit, result.imported().state());
    CommitCheckpoint(edit, result.imported());
  }
  Rewind(edit);
  if (!edit.can().has_fixed_inputs) return;
  AdoptState(edit, v1::TrainState(edit.record.state()));
  edit.job.set_engine(EngineOf(plan.model()));
  edit.job.set_engine_reason(plan.model().engine_reason());
  edit.Note(Event::PREPARED, absl::StrCat("Prepared ", Count(plan.train().rows(), "row"), " of ",
                                          Count(plan.train().tokens(), "token"), " in all, for ",
                                          Count(edit.job.total_steps(), "step"), "."));
  for (const std::string& warning : plan.warnings()) edit.Note(Event::WARNING, warning);
}

void EndPreparation(JobEdit& edit) {
  const PreparationEnd end = AfterPreparation(edit.record);
  const Running running = ReleaseTask(edit);
  if (end.has_plan) AdoptPlan(edit, running.result());
  if (const std::string& unseen = running.outcome().job_folder_unseen(); !unseen.empty()) {
    edit.Note(Event::WARNING, unseen);
  }
  if (!end.retry.empty()) {
    edit.Note(Event::WARNING, end.retry);
    const int tries = edit.record.fruitless_restarts();
    *edit.record.mutable_not_before() = ToProto(edit.now + BackOff(tries));
    edit.record.set_fruitless_restarts(tries + 1);
  }
  edit.Enter(end.next);
}

void EndRescue(JobEdit& edit) {
  const RescueEnd end = AfterRescue(edit.record);
  const Running running = ReleaseTask(edit);
  // What a lost node was to save, the others may have copies of.
  const bool from_copies =
      !running.lost_node().empty() && IsWhollyHeld(edit.record, running.snapshot());
  if (end.keeps_snapshot || from_copies) {
    *edit.record.mutable_snapshot() = running.snapshot();
    edit.record.set_snapshot_scattered(running.snapshot_scattered() || from_copies);
  } else {
    if (!running.lost_node().empty()) NoteSnapshotLost(edit, running.snapshot());
    KeepHoldersOf(edit, nullptr);
  }
  if (!end.next) return;
  if (IsStopped(end.next->state)) return StopJob(edit, *end.next);
  edit.record.set_pause_reason(running.stop_reason());
  edit.Enter(*end.next);
}

}  // namespace

void EndOnNode(JobEdit& edit, const std::string& node, const v1::Report::Ended& ended) {
  Running& running = *edit.record.mutable_running();
  v1::Report::Ended& outcome = *running.mutable_outcome();
  if (std::ranges::none_of(running.parts(), &Running::Part::ended)) {
    *outcome.mutable_snapshots() = ended.snapshots();
  }
  KeepShared(ended.snapshots(), outcome);
  if (running.kind() == Running::ATTEMPT) NoteHeld(edit, node, ended.held());
  outcome.mutable_relayed()->MergeFrom(ended.relayed());
  if (ended.snapshot_unreachable()) outcome.set_snapshot_unreachable(true);
  outcome.mutable_exits()->MergeFrom(ended.exits());
  outcome.set_hung_seconds(std::max(outcome.hung_seconds(), ended.hung_seconds()));
  // A part that we had killed before it began says nothing about why.
  if (ended.never_started() && !running.aborting()) outcome.set_never_started(true);
  if (!ended.storage_unseen().empty()) {
    outcome.set_storage_unseen(absl::StrCat(node, " was not used: ", ended.storage_unseen(), "."));
  }
  if (!ended.job_folder_unseen().empty()) {
    outcome.set_job_folder_unseen(absl::StrCat(
        node,
        running.staged() ? " cannot fetch the job's files: " : " cannot see the job's folder: ",
        ended.job_folder_unseen(), "."));
  }
  running.set_aborting(running.aborting() || !WentWell(running.kind(), ended));
  const bool waits_for_port = running.kind() == Running::ATTEMPT &&
                              running.rendezvous_port() == 0 && !running.waits_for_files();
  for (Running::Part& part : *running.mutable_parts()) {
    const bool never_ordered = waits_for_port && part.first_rank() > 0;
    if (part.node() == node || never_ordered) part.set_ended(true);
  }
  ResendOrders(edit);
  if (!std::ranges::all_of(running.parts(), &Running::Part::ended)) return;

  // A lost node's last reports are lost with it, and a rescue may die between saving and saying so.
  if (!running.lost_node().empty() || !outcome.storage_unseen().empty() ||
      running.kind() == Running::RESCUE) {
    edit.record.set_unsearched(true);
  }
  if (running.kind() == Running::ATTEMPT) return EndAttempt(edit);
  if (!outcome.job_folder_unseen().empty()) AwaitStorage(edit);
  running.kind() == Running::PREPARATION ? EndPreparation(edit) : EndRescue(edit);
}

void LoseNode(JobEdit& edit, const std::string& node, const std::string& detail, bool cut_off) {
  const bool held = HoldsSnapshot(edit.record, node);
  NoteHeld(edit, node, {});
  if (held) ScatterSnapshot(edit);
  const Running::Part* part = PartOn(edit.record, node);
  if (part == nullptr) return;
  Running& running = *edit.record.mutable_running();
  running.mutable_outcome()->clear_snapshots();
  running.set_snapshot_lost(true);
  if (!IsAwaited(running, *part)) return;
  if (cut_off) edit.record.set_cut_off(true);
  if (running.lost_node().empty()) {
    running.set_lost_node(node);
    running.set_lost_detail(detail);
  }
  EndOnNode(edit, node, {});
}

}  // namespace ballast
