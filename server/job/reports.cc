// Lifecycle: what agents report about a task while it runs.
#include <algorithm>

#include "common/base/units.h"
#include "common/checkpoint/retention.h"
#include "common/job/abilities.h"
#include "server/job/lifecycle.h"
#include "server/job/tasks.h"

namespace ballast {

using v1::Event;
using v1::Job;

void Lifecycle::Apply(const std::string& node, const v1::Report& report) {
  // A superseded attempt may still talk, but it can change nothing.
  const Running::Part* part = PartOn(record_, node);
  if (part == nullptr || part->ended() || record_.running().task() != report.task()) return;
  Running& running = *record_.mutable_running();
  if (report.planning().has_progress()) {
    job_.set_state_reason(report.planning().progress());
  } else if (report.has_planning()) {
    *running.mutable_result() = report.planning();
  } else if (report.has_ended()) {
    EndPart(node, report.ended());
  } else if (report.has_launched() && running.kind() == Running::ATTEMPT) {
    const auto& pids = report.launched().pids();
    for (int index = 0; index < std::min(pids.size(), part->ranks()); ++index) {
      attempt().mutable_ranks(part->first_rank() + index)->set_pid(pids[index]);
    }
    if (part->first_rank() == 0) {
      running.set_rendezvous_port(report.launched().rendezvous_port());
      running.set_rendezvous_secret(report.launched().rendezvous_secret());
    }
    if (part->first_rank() == 0 && running.parts_size() > 1) Reorder(running);
    // A command may never say more. One that has before will say when it trains again.
    const bool will_say = job_.state() == Job::RECOVERING && record_.highest().step() > 0;
    if (!can().reports_steps && part->first_rank() == 0 && !will_say) {
      record_.clear_failed_attempt();
      record_.clear_progress_time();
      GoOn(now_);
    }
  } else if (report.has_from_rank() && running.kind() != Running::PREPARATION) {
    ApplyRankReport(report.from_rank().rank(), report.from_rank().report());
  }
}

void Lifecycle::ApplyRankReport(int rank, const v1::RankReport& report) {
  if (report.has_sizing()) {
    *record_.mutable_running()->mutable_sizing() = report.sizing();
    ShowLayout(*record_.mutable_layout() = report.sizing().present().layout(), attempt());
  }
  if (report.has_started()) Begin(report.started());
  if (report.has_progress()) Advance(report.progress());
  if (report.has_event()) Note(report.event());
  if (report.has_saved()) Commit(report.saved());
  if (report.has_save_failed()) NoteFailedSave(report.save_failed());
  if (report.has_peak_memory_bytes() && rank >= 0 && rank < attempt().ranks_size()) {
    attempt().mutable_ranks(rank)->set_peak_memory_bytes(report.peak_memory_bytes());
  }
}

void Lifecycle::NoteFailedSave(const v1::RankReport::SaveFailed& failed) {
  constexpr absl::Duration kRespite = absl::Minutes(1);
  Note(Event::CHECKPOINT_FAILED, failed.message());
  if (failed.blocking()) SetState(Job::RECOVERING, failed.message());
  if (!failed.blocking() && !failed.yield_called_off()) return;
  Running& running = *record_.mutable_running();
  *running.mutable_no_yield_before() = ToProto(now_ + kRespite);
  if (running.yield_cause() == v1::Attempt::CAUSE_UNSPECIFIED) return;
  Note(Event::WARNING, absl::StrCat("It was to stop, ", running.yield_reason(),
                                    ". That is called off, since it could not save."));
  running.clear_yield_cause();
  if (!failed.blocking() && running.order() == v1::Task::RUN) job_.clear_state_reason();
}

void Lifecycle::Begin(const v1::RankReport::Started& started) {
  attempt().set_snapshots(started.snapshots());
  can().resumes ? Adopt(started.state()) : BeginScript(started);
  // The report may have waited for a server that was away.
  const absl::Time began = std::clamp(FromProto(started.time()),
                                      std::min(now_, FromProto(attempt().start_time())), now_);
  if (!record_.has_active_since()) *record_.mutable_active_since() = ToProto(began);
  ChargeUntil(began);
  record_.clear_failed_attempt();
  if (record_.rolling_back()) effects_.untidy_jobs.insert(job_.id());
  record_.clear_rolling_back();
  GoOn(began);
}

void Lifecycle::BeginScript(const v1::RankReport::Started& started) {
  *record_.mutable_running()->mutable_started() = started;
  record_.set_script_listens(started.listens());
  store_.PassSteps(job_.id(), job_.step(), started.state().step());
  GoBackTo(started.state());
  DiscardLaterRows();
  job_.set_total_steps(started.total_steps());
  attempt().set_start_step(job_.step());
  attempt().set_end_step(job_.step());
  attempt().set_micro_batch_size(started.micro_batch_size());
  attempt().set_evaluation_micro_batch_size(started.micro_batch_size());
}

void Lifecycle::GoOn(absl::Time began) {
  // Others show by a new step that their files can be read.
  if (!HasSteps(job_)) record_.clear_storage_waits();
  if (record_.has_fault_time()) {
    effects_.recovery_seconds.push_back(
        absl::ToDoubleSeconds(began - FromProto(record_.fault_time())));
    record_.clear_fault_time();
  }
  const bool ending = record_.running().order() != v1::Task::RUN ||
                      record_.running().yield_cause() != v1::Attempt::CAUSE_UNSPECIFIED;
  SetState(Job::RUNNING, ending ? std::string(job_.state_reason()) : "");
}

void Lifecycle::Advance(const v1::RankReport::Progress& progress) {
  store_.PassSteps(job_.id(), job_.step(), progress.state().step() - (progress.has_step() ? 1 : 0));
  Adopt(progress.state());
  attempt().set_end_step(job_.step());
  if (!progress.has_step()) return;
  const v1::Step& step = progress.step();
  if (step.has_validation_loss()) record_.set_validation_loss(step.validation_loss());
  if (step.step() != record_.last_step().step()) {
    record_.set_kept_seconds(record_.kept_seconds() + step.seconds());
    *record_.mutable_last_step() = step;
    *record_.mutable_progress_time() = step.end_time();
  } else if (step.has_validation_loss()) {
    // The final evaluation came after the step was reported, and perhaps saved.
    record_.mutable_last_step()->set_validation_loss(step.validation_loss());
    if (auto saved = NewestCheckpoint(); saved && saved->checkpoint.step() == step.step()) {
      saved->checkpoint.set_validation_loss(step.validation_loss());
      store_.PutCheckpoint(job_.id(), *saved);
    }
  }
  store_.PutStep(job_.id(), record_.last_step());
}

void Lifecycle::Commit(const v1::SavedCheckpoint& saved) {
  // Reports come in order, so its step rows are stored. If not, history would have a hole.
  if (saved.checkpoint().step() > job_.step()) return;
  Record(saved);
  const std::vector<std::string> expired = Expired(Checkpoints(), job_.spec().checkpoint());
  DropCheckpoints(
      [&](const v1::Checkpoint& each) { return std::ranges::count(expired, each.path()) > 0; });
}

void Lifecycle::Record(const v1::SavedCheckpoint& saved) {
  StoredCheckpoint stored{.checkpoint = saved.checkpoint(), .state = saved.state()};
  stored.checkpoint.set_state(v1::Checkpoint::COMMITTED);
  store_.PutCheckpoint(job_.id(), stored);
  store_.MarkSaved(job_.id(), stored.checkpoint.step());
  *record_.mutable_last_checkpoint_time() = stored.checkpoint.create_time();
  record_.set_last_checkpoint_step(stored.checkpoint.step());
  if (saved.stall_seconds() > 0) effects_.stall_seconds.push_back(saved.stall_seconds());
  Note(Event::CHECKPOINT_COMMITTED, absl::StrCat("Saved step ", stored.checkpoint.step(), " (",
                                                 FormatBytes(BytesOf(stored.checkpoint)), ")."));
}

std::vector<v1::Checkpoint> Lifecycle::Checkpoints() {
  std::vector<v1::Checkpoint> all;
  for (StoredCheckpoint& each : store_.ListCheckpoints(job_.id())) {
    all.push_back(std::move(each.checkpoint));
  }
  return all;
}

void Lifecycle::NoteDeleted(const std::vector<std::string>& paths) {
  for (const std::string& path : paths) google::protobuf::erase(*record_.mutable_discarded(), path);
}

void Lifecycle::DropCheckpoints(const std::function<bool(const v1::Checkpoint&)>& unwanted) {
  job_.set_stored_bytes(0);
  for (const StoredCheckpoint& stored : store_.ListCheckpoints(job_.id())) {
    if (unwanted(stored.checkpoint)) {
      store_.DeleteCheckpoint(stored.checkpoint.path());
      record_.add_discarded(stored.checkpoint.path());
      effects_.untidy_jobs.insert(job_.id());
    } else {
      job_.set_stored_bytes(job_.stored_bytes() + BytesOf(stored.checkpoint));
    }
  }
}

}  // namespace ballast
