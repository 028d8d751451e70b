#include "server/job/reports.h"

#include <algorithm>

#include "common/base/units.h"
#include "server/job/checkpoints.h"
#include "server/job/holders.h"
#include "server/job/orders.h"
#include "server/job/progress.h"
#include "server/job/replay.h"
#include "server/job/task_end.h"
#include "server/job/tasks.h"

namespace ballast {
namespace {

using v1::Event;
using v1::Job;

void EndRecovery(JobEdit& edit, absl::Time began) {
  // Others show by a new step that their files can be read.
  if (!HasSteps(edit.job)) edit.record.clear_storage_waits();
  if (edit.record.has_fault_time()) {
    edit.effects.recovery_seconds.push_back(
        absl::ToDoubleSeconds(began - FromProto(edit.record.fault_time())));
    edit.record.clear_fault_time();
    if (edit.job.attempts_size() > 1) {
      const v1::Attempt& failed = edit.job.attempts(edit.job.attempts_size() - 2);
      edit.Notify(absl::StrCat(
          "has recovered",
          HasSteps(edit.job) ? absl::StrCat(", and goes on from step ", edit.job.step()) : "", ". ",
          failed.detail()));
    }
  }
  const bool ending = edit.record.running().order() != v1::Task::RUN ||
                      edit.record.running().yield_cause() != v1::Attempt::CAUSE_UNSPECIFIED;
  edit.Enter({.state = Job::RUNNING, .reason = ending ? std::string(edit.job.state_reason()) : ""});
}

void BeginScript(JobEdit& edit, const v1::RankReport::Started& started) {
  *edit.record.mutable_running()->mutable_started() = started;
  edit.record.set_script_listens(started.listens());
  edit.store.PassSteps(edit.job.id(), edit.job.step(), started.state().step());
  GoBackTo(edit, started.state());
  DiscardLaterRows(edit);
  edit.job.set_total_steps(started.total_steps());
  edit.attempt().set_start_step(edit.job.step());
  edit.attempt().set_end_step(edit.job.step());
  edit.attempt().set_micro_batch_size(started.micro_batch_size());
  edit.attempt().set_evaluation_micro_batch_size(started.micro_batch_size());
}

void BeginTraining(JobEdit& edit, const v1::RankReport::Started& started) {
  edit.attempt().set_snapshots(started.snapshots());
  edit.can().resumes ? AdoptState(edit, started.state()) : BeginScript(edit, started);
  RecordSettings(edit);
  // The report may have waited for a server that was away.
  const absl::Time began =
      std::clamp(FromProto(started.time()),
                 std::min(edit.now, FromProto(edit.attempt().start_time())), edit.now);
  if (!edit.record.has_active_since()) *edit.record.mutable_active_since() = ToProto(began);
  ChargeUntil(edit, began);
  edit.record.clear_failed_attempt();
  if (edit.record.rolling_back()) edit.effects.untidy_jobs.insert(edit.job.id());
  edit.record.clear_rolling_back();
  EndRecovery(edit, began);
}

void NoteFailedSave(JobEdit& edit, const v1::RankReport::SaveFailed& failed) {
  constexpr absl::Duration kRespite = absl::Minutes(1);
  edit.Note(Event::CHECKPOINT_FAILED, failed.message());
  edit.job.set_save_error(failed.message());
  if (failed.blocking()) edit.Enter({.state = Job::RECOVERING, .reason = failed.message()});
  if (!failed.blocking() && !failed.yield_called_off()) return;
  Running& running = *edit.record.mutable_running();
  *running.mutable_no_yield_before() = ToProto(edit.now + kRespite);
  if (running.yield_cause() == v1::Attempt::CAUSE_UNSPECIFIED) return;
  edit.Note(Event::WARNING, absl::StrCat("It was to stop, ", running.yield_reason(),
                                         ". That is called off, since it could not save."));
  running.clear_yield_cause();
  if (!failed.blocking() && running.order() == v1::Task::RUN) edit.job.clear_state_reason();
}

void LeaveFallback(JobEdit& edit) {
  const Running& running = edit.record.running();
  const v1::Layout& present = running.sizing().present().layout();
  if (!present.has_crowded() || running.order() != v1::Task::RUN ||
      running.yield_cause() != v1::Attempt::CAUSE_UNSPECIFIED ||
      edit.now < FromProto(running.no_yield_before())) {
    return;
  }
  v1::Layout& layout = *edit.record.mutable_layout() = present.crowded().before();
  layout.set_rows(present.rows());
  AskToYield(edit, v1::Attempt::RESIZED, "to go on with the memory that another process has freed");
}

void ApplyRankReport(JobEdit& edit, int rank, const v1::RankReport& report) {
  if (report.has_sizing()) {
    *edit.record.mutable_running()->mutable_sizing() = report.sizing();
    ShowLayout(*edit.record.mutable_layout() = report.sizing().present().layout(), edit.attempt());
  }
  if (report.has_started()) BeginTraining(edit, report.started());
  if (report.has_snapshots()) edit.attempt().set_snapshots(report.snapshots());
  if (report.has_progress()) {
    RecordProgress(edit, report.progress());
    // Every rank has loaded, and has slots of its own.
    if (!edit.record.holders().empty() && !edit.record.running().aborting() &&
        std::ranges::none_of(edit.record.running().parts(), &Running::Part::ended)) {
      KeepHoldersOf(edit, nullptr);
      ResendOrders(edit);
    }
  }
  if (report.has_activity()) edit.job.set_activity(report.activity());
  if (report.room_again()) LeaveFallback(edit);
  if (report.has_event()) edit.Note(report.event());
  if (report.has_saved()) CommitCheckpoint(edit, report.saved());
  if (report.has_save_failed()) NoteFailedSave(edit, report.save_failed());
  if (report.has_peak_memory_bytes() && rank >= 0 && rank < edit.attempt().ranks_size()) {
    edit.attempt().mutable_ranks(rank)->set_peak_memory_bytes(report.peak_memory_bytes());
  }
}

}  // namespace

void ApplyReport(JobEdit& edit, const std::string& node, const v1::Report& report) {
  // A superseded attempt may still talk, but it can change nothing.
  Running::Part* part = PartOn(edit.record, node);
  if (part == nullptr || part->ended() || edit.record.running().task() != report.task()) return;
  Running& running = *edit.record.mutable_running();
  if (report.planning().has_progress()) {
    edit.job.set_state_reason(report.planning().progress());
  } else if (report.has_planning()) {
    *running.mutable_result() = report.planning();
  } else if (report.ready()) {
    part->set_ready(true);
    if (std::ranges::all_of(running.parts(), &Running::Part::ready)) ResendOrders(edit);
  } else if (report.has_copied()) {
    *part->mutable_copied() = report.copied();
  } else if (report.has_peer_refused()) {
    if (Running::Part* gone = PartOn(edit.record, report.peer_refused())) gone->set_refused(true);
  } else if (report.has_ended()) {
    EndOnNode(edit, node, report.ended());
  } else if (report.has_launched() && running.kind() == Running::ATTEMPT) {
    const auto& pids = report.launched().pids();
    for (int index = 0; index < std::min(pids.size(), part->ranks()); ++index) {
      edit.attempt().mutable_ranks(part->first_rank() + index)->set_pid(pids[index]);
    }
    if (part->first_rank() == 0) {
      running.set_rendezvous_port(report.launched().rendezvous_port());
      running.set_rendezvous_secret(report.launched().rendezvous_secret());
    }
    if (part->first_rank() == 0 && running.parts_size() > 1) ResendOrders(edit);
    // A command may never say more. One that has before will say when it trains again.
    const bool will_say = edit.job.state() == Job::RECOVERING && edit.record.highest().step() > 0;
    if (!edit.can().reports_steps && part->first_rank() == 0 && !will_say) {
      edit.record.clear_failed_attempt();
      edit.record.clear_progress_time();
      EndRecovery(edit, edit.now);
    }
  } else if (report.has_from_rank() && running.kind() != Running::PREPARATION) {
    ApplyRankReport(edit, report.from_rank().rank(), report.from_rank().report());
  }
}

}  // namespace ballast
