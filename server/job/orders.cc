#include "server/job/orders.h"

#include <utility>

#include "common/base/units.h"
#include "common/rpc/rpc.h"
#include "server/job/checkpoints.h"
#include "server/job/holders.h"
#include "server/job/progress.h"
#include "server/job/replay.h"
#include "server/job/tasks.h"

namespace ballast {
namespace {

using v1::Job;

Running& IssueTask(JobEdit& edit, const Spread& spread, Running::Kind kind) {
  edit.record.set_tasks_issued(edit.record.tasks_issued() + 1);
  // A back-off outlasts a rescue.
  if (kind != Running::RESCUE) edit.record.clear_not_before();
  Running& running = *edit.record.mutable_running();
  running.set_task(edit.record.tasks_issued());
  for (int first_rank = 0; const auto& [node, ranks] : spread) {
    Running::Part& part = *running.add_parts();
    part.set_node(node);
    part.set_first_rank(std::exchange(first_rank, first_rank + ranks));
    part.set_ranks(ranks);
    if (edit.is_remote(node)) running.set_staged(true);
  }
  running.set_peer_secret(RandomHex(16));
  running.set_order(v1::Task::RUN);
  running.set_kind(kind);
  if (const std::optional<StoredCheckpoint> newest = NewestCheckpoint(edit)) {
    running.set_checkpoint(newest->checkpoint.path());
    running.set_checkpoint_step(newest->checkpoint.step());
  }
  if (edit.record.has_snapshot() && kind != Running::PREPARATION) {
    *running.mutable_snapshot() = edit.record.snapshot();
    running.set_snapshot_scattered(edit.record.snapshot_scattered());
    // Its holders keep it, and get the new secret.
    KeepHoldersOf(edit, &running.snapshot());
    edit.record.clear_snapshot();
    edit.record.clear_snapshot_scattered();
  }
  DropSnapshot(edit);
  ResendOrders(edit);
  return running;
}

void OrderTask(JobEdit& edit, v1::Task::Order order, const std::string& reason) {
  edit.record.mutable_running()->set_order(order);
  edit.job.set_state_reason(reason);
  ResendOrders(edit);
}

void StopAfterRescue(JobEdit& edit, const Transition& stop) {
  edit.record.mutable_running()->set_stop_state(stop.state);
  edit.record.mutable_running()->set_stop_reason(stop.reason);
}

// What the task does when it is asked to stop, for people.
std::string_view Halting(const v1::JobRecord& record) {
  const bool saves =
      AbilitiesOf(record.job().spec()).resumes || record.running().started().listens();
  return saves ? "Saving" : "Stopping";
}

}  // namespace

void StartPreparation(JobEdit& edit, const std::string& node) {
  IssueTask(edit, {{node, 1}}, Running::PREPARATION);
  edit.Enter({.state = Job::PREPARING, .reason = std::string(edit.can().preparing)});
}

void StartAttempt(JobEdit& edit, const std::vector<Share>& shares, const std::string& address) {
  Spread spread;
  int ranks = 0;
  for (const Share& share : shares)
    ranks += spread.emplace_back(share.node, std::ssize(share.devices)).second;
  if (spread != LastSpread(edit.record)) ScatterSnapshot(edit);
  // A layout is chosen for one number of ranks.
  const int ranks_before = edit.job.attempts().empty() ? edit.job.spec().resources().ranks()
                                                       : edit.attempt().ranks_size();
  if (ranks_before != ranks && !edit.record.has_replay()) edit.record.clear_layout();
  // The process that crowded it stays behind.
  if (const v1::Layout::Crowded crowded = edit.record.layout().crowded();
      !crowded.node().empty() && std::ranges::count(shares, crowded.node(), &Share::node) == 0) {
    *edit.record.mutable_layout() = crowded.before();
  }
  Rewind(edit);
  if (edit.record.has_waiting_since()) {
    edit.effects.queue_seconds.push_back(
        absl::ToDoubleSeconds(edit.now - FromProto(edit.record.waiting_since())));
  }
  edit.record.clear_claims_slots();
  Running& running = IssueTask(edit, spread, Running::ATTEMPT);
  edit.record.set_attempt_task(running.task());
  edit.record.set_staged(running.staged());
  running.set_waits_for_files(spread.size() > 1 &&
                              (running.staged() || running.snapshot_scattered() ||
                               !edit.record.uploads().empty() ||
                               !edit.record.plan().uploads().empty()));
  running.set_rendezvous_address(address);
  ChooseStopStep(edit);
  running.set_unsaved_seconds(
      edit.store.SecondsOfStepsAfter(edit.job.id(), running.checkpoint_step()));
  const bool on_cpu = shares.front().devices.front() == "cpu";
  edit.record.mutable_layout()->set_device(on_cpu ? "cpu" : "cuda");

  v1::Attempt& next = *edit.job.add_attempts();
  next.set_number(edit.job.attempts_size());
  *next.mutable_start_time() = ToProto(edit.now);
  next.set_start_step(edit.job.step());
  next.set_end_step(edit.job.step());
  next.set_restored_from(running.checkpoint().empty() ? v1::Attempt::NOTHING
                                                      : v1::Attempt::CHECKPOINT);
  if (running.has_snapshot()) next.set_restored_from(v1::Attempt::SNAPSHOT);
  ShowLayout(edit.record.layout(), next);
  for (const Share& share : shares) {
    for (const std::string& device : share.devices) {
      v1::Attempt::Rank& rank = *next.add_ranks();
      rank.set_rank(next.ranks_size() - 1);
      rank.set_node(share.node);
      rank.set_device(device);
    }
  }
  edit.store.RecordAttempt(edit.job.id(), next);
  const int wanted = SpecToRun(edit.record).resources().ranks();
  const std::string from =
      absl::StrCat(", from the ", running.has_snapshot() ? "snapshot" : "checkpoint", " of step ",
                   edit.job.step());
  edit.Note(
      v1::Event::ATTEMPT_STARTED,
      absl::StrCat("Attempt ", next.number(), " starts on ",
                   Count(next.ranks_size(), on_cpu ? "CPU slot" : "GPU"), " of ", NameNodes(next),
                   ranks < wanted ? absl::StrCat(" (it would like ", wanted, ")") : "",
                   next.restored_from() == v1::Attempt::NOTHING ? "" : from, "."));
  if (edit.job.state() != Job::RECOVERING)
    edit.Enter({.state = Job::RUNNING, .reason = std::string(edit.can().starting)});
}

void SaveSnapshot(JobEdit& edit) {
  if (edit.record.snapshot().state().step() > NewestCheckpointStep(edit)) {
    IssueTask(edit, SaversOf(edit.record), Running::RESCUE);
  }
  DropSnapshot(edit);
}

void AskToYield(JobEdit& edit, v1::Attempt::Cause cause, const std::string& reason) {
  Running& running = *edit.record.mutable_running();
  running.set_yield_cause(cause);
  running.set_yield_reason(reason);
  running.set_yields(running.yields() + 1);
  OrderTask(edit, v1::Task::RUN, absl::StrCat(Halting(edit.record), ", ", reason, "."));
}

void AskToEnd(JobEdit& edit, const Transition& stop) {
  if (!edit.record.has_running()) {
    StopJob(edit, stop);
  } else if (edit.record.running().kind() == Running::RESCUE) {
    StopAfterRescue(edit, stop);
  } else if (stop.state == Job::PAUSED) {
    OrderTask(edit, v1::Task::STOP, absl::StrCat(Halting(edit.record), ", to pause."));
  } else {
    OrderTask(edit, v1::Task::KILL, "Cancelling.");
  }
}

void StopJob(JobEdit& edit, const Transition& stop) {
  v1::JobRecord& record = edit.record;
  const bool pauses = stop.state == Job::PAUSED;
  if (pauses && record.unsearched() && edit.job.step() != NewestCheckpointStep(edit)) {
    record.set_pause_reason(stop.reason);
    edit.Enter({.state = Job::RECOVERING,
                .reason = "Looking for its newest checkpoint, before it pauses."});
    return;
  }
  record.clear_pause_reason();
  SaveSnapshot(edit);
  if (record.has_running()) {
    StopAfterRescue(edit, stop);
    edit.job.set_state_reason(absl::StrCat(
        "Saving step ", record.running().snapshot().state().step(), " before it stops."));
    return;
  }
  if (pauses) {
    Rewind(edit);
    // With the later rows gone, a lost node's late rescue would leave a hole in the history.
    if (!record.unsearched()) record.set_attempt_task(record.tasks_issued());
  }
  edit.Enter(WithResumePoint(stop, NewestCheckpointStep(edit)));
}

void ResendOrders(JobEdit& edit) {
  for (const Running::Part& part : edit.record.running().parts()) {
    edit.effects.nodes_with_new_orders.insert(part.node());
  }
}

Running ReleaseTask(JobEdit& edit) {
  Running running = edit.record.running();
  ResendOrders(edit);
  edit.effects.untidy_jobs.insert(edit.job.id());
  edit.record.clear_running();
  return running;
}

}  // namespace ballast
