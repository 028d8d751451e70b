// Lifecycle: what agents report about a job.
#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/process.h"
#include "common/units.h"
#include "server/core/lifecycle.h"
#include "server/recovery/policy.h"
#include "server/recovery/retention.h"

namespace ballast {
namespace {

using v1::Attempt;
using v1::Event;
using v1::Job;

std::string Summary(const v1::JobRecord& record) {
  const Job& job = record.job();
  std::string text = absl::StrFormat("Trained %s to a loss of %.4f.", Count(job.step(), "step"),
                                     record.last_step().loss());
  if (job.skipped_steps() > 0) {
    absl::StrAppend(&text, " It skipped ", Count(job.skipped_steps(), "batch"),
                    " that overflowed.");
  }
  return text;
}

}  // namespace

void Lifecycle::Apply(const v1::Report& report) {
  // A superseded attempt may still talk, but it can change nothing.
  if (!record_.has_running() || record_.running().task() != report.task()) return;
  if (!record_.running().training()) {
    if (report.planning().has_progress()) {
      job_.set_state_reason(report.planning().progress());
    } else if (report.has_planning()) {
      *record_.mutable_running()->mutable_result() = report.planning();
    } else if (report.has_ended()) {
      EndPreparation(report.ended());
    }
  } else if (report.has_launched()) {
    const auto& pids = report.launched().pids();
    for (int rank = 0; rank < std::min(pids.size(), attempt().ranks_size()); ++rank) {
      attempt().mutable_ranks(rank)->set_pid(pids[rank]);
    }
  } else if (report.has_from_rank()) {
    ApplyRankReport(report.from_rank().rank(), report.from_rank().report());
  } else if (report.has_ended()) {
    EndAttempt(Diagnose(report.ended(), record_.running().order(), job_.step()));
  }
}

void Lifecycle::LoseNode(const std::string& detail) {
  if (!record_.running().training()) {
    EndPreparation({});
  } else if (record_.running().order() == v1::Task::KILL) {
    EndAttempt(Diagnose({}, v1::Task::KILL, job_.step()));
  } else {
    EndAttempt({.cause = Attempt::NODE_LOST, .culprit_rank = {}, .detail = detail});
  }
}

void Lifecycle::ApplyRankReport(int rank, const v1::RankReport& report) {
  if (report.has_started()) Begin(report.started());
  if (report.has_progress()) Advance(report.progress());
  if (report.has_event()) Note(report.event());
  if (report.has_saved()) Commit(report.saved());
  if (report.has_save_failed()) {
    Note(Event::CHECKPOINT_FAILED, report.save_failed().message());
    if (report.save_failed().blocking()) SetState(Job::RECOVERING, report.save_failed().message());
  }
  if (report.has_peak_memory_bytes() && rank >= 0 && rank < attempt().ranks_size()) {
    attempt().mutable_ranks(rank)->set_peak_memory_bytes(report.peak_memory_bytes());
  }
}

void Lifecycle::Begin(const v1::RankReport::Started& started) {
  *record_.mutable_layout() = started.layout();
  attempt().set_micro_batch_size(started.layout().micro_batch_size());
  attempt().set_sharding(started.layout().sharding());
  Adopt(started.state());
  if (!record_.has_active_since()) *record_.mutable_active_since() = ToProto(now_);
  if (record_.has_fault_time()) {
    effects_.recovery_seconds.push_back(
        absl::ToDoubleSeconds(now_ - FromProto(record_.fault_time())));
    record_.clear_fault_time();
  }
  const bool ending = record_.running().order() != v1::Task::RUN;
  SetState(Job::RUNNING, ending ? std::string(job_.state_reason()) : "");
}

void Lifecycle::Advance(const v1::RankReport::Progress& progress) {
  Adopt(progress.state());
  attempt().set_end_step(job_.step());
  if (!progress.has_step()) return;
  const v1::Step& step = progress.step();
  if (step.has_validation_loss()) record_.set_validation_loss(step.validation_loss());
  if (step.step() != record_.last_step().step()) {
    record_.set_kept_seconds(record_.kept_seconds() + step.seconds());
    *record_.mutable_last_step() = step;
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

void Lifecycle::Commit(const v1::RankReport::Saved& saved) {
  // Reports come in order, so its step rows are stored. If not, history would have a hole.
  if (saved.checkpoint().step() > job_.step()) return;
  StoredCheckpoint stored{.checkpoint = saved.checkpoint(), .state = saved.state()};
  stored.checkpoint.set_state(v1::Checkpoint::COMMITTED);
  store_.PutCheckpoint(job_.id(), stored);
  *record_.mutable_last_checkpoint_time() = stored.checkpoint.create_time();
  if (saved.stall_seconds() > 0) effects_.stall_seconds.push_back(saved.stall_seconds());
  Note(Event::CHECKPOINT_COMMITTED, absl::StrCat("Saved step ", stored.checkpoint.step(), " (",
                                                 FormatBytes(BytesOf(stored.checkpoint)), ")."));

  std::vector<v1::Checkpoint> all;
  for (StoredCheckpoint& each : store_.ListCheckpoints(job_.id())) {
    all.push_back(std::move(each.checkpoint));
  }
  const std::vector<std::string> expired = Expired(all, job_.spec().checkpoint());
  job_.set_stored_bytes(0);
  for (const v1::Checkpoint& checkpoint : all) {
    if (std::ranges::find(expired, checkpoint.path()) == expired.end()) {
      job_.set_stored_bytes(job_.stored_bytes() + BytesOf(checkpoint));
    } else {
      store_.DeleteCheckpoint(checkpoint.path());
      effects_.untidy_jobs.insert(job_.id());
    }
  }
}

void Lifecycle::EndPreparation(const v1::Report::Ended& ended) {
  const v1::JobRecord::Running running = record_.running();
  Release();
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
    const v1::Plan& plan = running.result().plan();
    // Losses on other data cannot compete for keep_best. The path is named by its content.
    if (plan.validation().path() != record_.plan().validation().path()) {
      for (StoredCheckpoint& stored : store_.ListCheckpoints(job_.id())) {
        stored.checkpoint.clear_validation_loss();
        store_.PutCheckpoint(job_.id(), stored);
      }
    }
    *record_.mutable_plan() = plan;
    record_.set_plan_outdated(false);
    record_.set_fruitless_restarts(0);
    job_.set_model_revision(plan.model().revision());
    Rewind();
    Note(Event::PREPARED, absl::StrCat("Prepared ", Count(plan.train().rows(), "row"), " of ",
                                       Count(plan.train().tokens(), "token"), " in all, for ",
                                       Count(job_.total_steps(), "step"), "."));
    for (const std::string& warning : plan.warnings()) Note(Event::WARNING, warning);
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
    SetState(Job::QUEUED, "Waiting for an agent to connect.");
  }
}

void Lifecycle::EndAttempt(Diagnosis diagnosis) {
  const v1::JobRecord::Running running = record_.running();
  Release();
  effects_.untidy_jobs.insert(job_.id());
  const bool restored = !running.restore_from().empty();
  if (diagnosis.cause == Attempt::STORAGE && restored) {
    MarkDamaged(running.restore_from(), diagnosis.detail);
  }
  JobHistory history{.fruitless_restarts = record_.fruitless_restarts(),
                     .checkpoint_step = {},
                     .restored = restored,
                     .pause_wanted = running.order() == v1::Task::STOP};
  if (const auto newest = NewestCheckpoint()) history.checkpoint_step = newest->checkpoint.step();
  if (diagnosis.cause == Attempt::COMPLETED && history.checkpoint_step != job_.step()) {
    diagnosis.cause = Attempt::CRASH;
    diagnosis.detail = "The ranks finished, but their last step was never committed.";
  }
  const RecoveryDecision decision = Decide(diagnosis.cause, history, job_.spec());

  *attempt().mutable_end_time() = ToProto(now_);
  attempt().set_cause(diagnosis.cause);
  if (diagnosis.culprit_rank) attempt().set_culprit_rank(*diagnosis.culprit_rank);
  attempt().set_detail(diagnosis.detail);
  attempt().set_action(decision.reason);
  const bool quotes_log = diagnosis.detail.find('\n') != std::string::npos;
  const std::string story =
      decision.reason.empty()
          ? diagnosis.detail
          : absl::StrCat(diagnosis.detail, quotes_log ? "\n" : " ", decision.reason);
  Note(Event::ATTEMPT_ENDED, absl::StrCat("Attempt ", attempt().number(), " ended (",
                                          Attempt::Cause_Name(diagnosis.cause), "). ", story));

  if (decision.next == Job::RECOVERING) {
    job_.set_restarts(job_.restarts() + 1);
    ++(*record_.mutable_restarts_by_cause())[Attempt::Cause_Name(diagnosis.cause)];
    record_.set_fruitless_restarts(record_.fruitless_restarts() + 1);
    *record_.mutable_not_before() = ToProto(now_ + decision.delay);
    if (!record_.has_fault_time()) *record_.mutable_fault_time() = ToProto(now_);
  }
  if (decision.next == Job::PAUSED) Rewind();
  SetState(decision.next, decision.next == Job::SUCCEEDED ? Summary(record_) : story);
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
