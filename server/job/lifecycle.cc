#include "server/job/lifecycle.h"

#include <algorithm>
#include <ranges>

#include "common/base/units.h"
#include "common/job/spec.h"
#include "server/job/tasks.h"

namespace ballast {

using v1::Job;

void Lifecycle::StartPreparation(const std::string& node) {
  Issue({{node, 1}}, Running::PREPARATION);
  SetState(Job::PREPARING, std::string(can().preparing));
}

void Lifecycle::StartAttempt(const std::vector<Share>& shares, const std::string& address) {
  Spread spread;
  int ranks = 0;
  for (const Share& share : shares)
    ranks += spread.emplace_back(share.node, std::ssize(share.devices)).second;
  if (spread != LastSpread(record_)) DropSnapshot();
  // A layout is chosen for one number of ranks.
  if (!job_.attempts().empty() && attempt().ranks_size() != ranks) record_.clear_layout();
  Rewind();
  if (record_.has_waiting_since()) {
    effects_.queue_seconds.push_back(
        absl::ToDoubleSeconds(now_ - FromProto(record_.waiting_since())));
  }
  record_.clear_claims_slots();
  Running& running = Issue(spread, Running::ATTEMPT);
  record_.set_attempt_task(running.task());
  running.set_rendezvous_address(address);
  running.set_unsaved_seconds(store_.SecondsOfStepsAfter(job_.id(), running.checkpoint_step()));
  const bool on_cpu = shares.front().devices.front() == "cpu";
  record_.mutable_layout()->set_device(on_cpu ? "cpu" : "cuda");

  v1::Attempt& next = *job_.add_attempts();
  next.set_number(job_.attempts_size());
  *next.mutable_start_time() = ToProto(now_);
  next.set_start_step(job_.step());
  next.set_end_step(job_.step());
  next.set_restored_from(running.checkpoint().empty() ? v1::Attempt::NOTHING
                                                      : v1::Attempt::CHECKPOINT);
  if (running.has_snapshot()) next.set_restored_from(v1::Attempt::SNAPSHOT);
  ShowLayout(record_.layout(), next);
  for (const Share& share : shares) {
    for (const std::string& device : share.devices) {
      v1::Attempt::Rank& rank = *next.add_ranks();
      rank.set_rank(next.ranks_size() - 1);
      rank.set_node(share.node);
      rank.set_device(device);
    }
  }
  store_.RecordAttempt(job_.id(), next);
  const int wanted = job_.spec().resources().ranks();
  const std::string from = absl::StrCat(
      ", from the ", running.has_snapshot() ? "snapshot" : "checkpoint", " of step ", job_.step());
  Note(v1::Event::ATTEMPT_STARTED,
       absl::StrCat("Attempt ", next.number(), " starts on ",
                    Count(next.ranks_size(), on_cpu ? "CPU slot" : "GPU"), " of ", NameNodes(next),
                    ranks < wanted ? absl::StrCat(" (it would like ", wanted, ")") : "",
                    next.restored_from() == v1::Attempt::NOTHING ? "" : from, "."));
  if (job_.state() != Job::RECOVERING) SetState(Job::RUNNING, std::string(can().starting));
}

void Lifecycle::Yield(v1::Attempt::Cause cause, const std::string& reason) {
  Running& running = *record_.mutable_running();
  running.set_yield_cause(cause);
  running.set_yield_reason(reason);
  running.set_yields(running.yields() + 1);
  Order(v1::Task::RUN, absl::StrCat(Halting(), ", ", reason, "."));
}

std::string_view Lifecycle::Halting() const {
  return !can().resumes && !record_.running().started().listens() ? "Stopping" : "Saving";
}

void Lifecycle::SaveSnapshot() {
  if (record_.snapshot().state().step() > NewestCheckpointStep()) {
    Issue(LastSpread(record_), Running::RESCUE);
  }
  DropSnapshot();
}

void Lifecycle::Save() {
  double active = record_.active_seconds();
  if (record_.has_active_since()) {
    active += absl::ToDoubleSeconds(now_ - FromProto(record_.active_since()));
  }
  job_.set_goodput(active > 0 ? std::clamp(record_.kept_seconds() / active, 0.0, 1.0) : 0);
  store_.UpdateJob(record_);
  effects_.changed_jobs.insert(job_.id());
  if (WantsSearch(record_)) effects_.unsearched_jobs.insert(job_.id());
  if (!job_.attempts().empty()) store_.PutAttempt(job_.id(), attempt());
}

Lifecycle::Running& Lifecycle::Issue(const Spread& spread, Running::Kind kind) {
  record_.set_tasks_issued(record_.tasks_issued() + 1);
  // A back-off outlasts a rescue.
  if (kind != Running::RESCUE) record_.clear_not_before();
  Running& running = *record_.mutable_running();
  running.set_task(record_.tasks_issued());
  for (int first_rank = 0; const auto& [node, ranks] : spread) {
    Running::Part& part = *running.add_parts();
    part.set_node(node);
    part.set_first_rank(std::exchange(first_rank, first_rank + ranks));
    part.set_ranks(ranks);
  }
  running.set_order(v1::Task::RUN);
  running.set_kind(kind);
  if (const std::optional<StoredCheckpoint> newest = NewestCheckpoint()) {
    running.set_checkpoint(newest->checkpoint.path());
    running.set_checkpoint_step(newest->checkpoint.step());
  }
  if (record_.has_snapshot()) *running.mutable_snapshot() = record_.snapshot();
  DropSnapshot();
  Reorder(running);
  return running;
}

void Lifecycle::Reorder(const Running& running) {
  for (const Running::Part& part : running.parts())
    effects_.nodes_with_new_orders.insert(part.node());
}

void Lifecycle::Order(v1::Task::Order order, const std::string& reason) {
  record_.mutable_running()->set_order(order);
  job_.set_state_reason(reason);
  Reorder(record_.running());
}

Lifecycle::Running Lifecycle::Release() {
  const Running running = record_.running();
  Reorder(running);
  effects_.untidy_jobs.insert(job_.id());
  record_.clear_running();
  return running;
}

std::optional<StoredCheckpoint> Lifecycle::NewestCheckpoint() {
  std::vector<StoredCheckpoint> all = store_.ListCheckpoints(job_.id());
  for (StoredCheckpoint& stored : all | std::views::reverse) {
    if (stored.checkpoint.state() == v1::Checkpoint::COMMITTED) return std::move(stored);
  }
  return std::nullopt;
}

int Lifecycle::NewestCheckpointStep() {
  return NewestCheckpoint().value_or(StoredCheckpoint()).checkpoint.step();
}

void Lifecycle::DropSnapshot() {
  if (!record_.has_snapshot()) return;
  for (const auto& [node, ranks] : LastSpread(record_)) effects_.nodes_with_new_orders.insert(node);
  record_.clear_snapshot();
}

void Lifecycle::Rewind() {
  // The rows may lead to a checkpoint that is yet to be found.
  if (record_.unsearched()) return;
  const std::optional<StoredCheckpoint> checkpoint = NewestCheckpoint();
  // A script may have saves of its own. Only it knows where it goes on from, so its rows stay
  // until it says.
  if (can().resumes || checkpoint) {
    GoBackTo(record_.has_snapshot() ? record_.snapshot().state()
                                    : checkpoint.value_or(StoredCheckpoint()).state);
  }
  if (can().resumes) DiscardLaterRows();
  record_.clear_last_checkpoint_time();
  record_.set_last_checkpoint_step(checkpoint ? checkpoint->checkpoint.step() : 0);
  if (checkpoint) *record_.mutable_last_checkpoint_time() = checkpoint->checkpoint.create_time();
}

void Lifecycle::GoBackTo(const v1::TrainState& state) {
  Charge(job_.step() - state.step(), 0);
  Adopt(state);
}

void Lifecycle::DiscardLaterRows() {
  const double seconds = store_.SecondsOfStepsAfter(job_.id(), job_.step());
  store_.DeleteStepsAfter(job_.id(), job_.step());
  record_.set_kept_seconds(record_.kept_seconds() - seconds);
  Charge(0, seconds);
  const std::vector<v1::Step> last = store_.ListSteps(job_.id(), job_.step() - 1, 1);
  record_.clear_last_step();
  if (!last.empty()) *record_.mutable_last_step() = last.front();
}

void Lifecycle::Charge(int steps, double seconds) {
  if (record_.failed_attempt() == 0) return;
  v1::Attempt& failed = *job_.mutable_attempts(record_.failed_attempt() - 1);
  failed.set_lost_steps(std::max(0, failed.lost_steps() + steps));
  failed.set_lost_seconds(failed.lost_seconds() + seconds);
  store_.PutAttempt(job_.id(), failed);
}

void Lifecycle::ChargeUntil(absl::Time time) {
  if (record_.has_progress_time()) {
    Charge(0, std::max(0.0, absl::ToDoubleSeconds(time - FromProto(record_.progress_time()))));
  }
  *record_.mutable_progress_time() = ToProto(time);
}

void Lifecycle::Adopt(const v1::TrainState& state) {
  *record_.mutable_state() = state;
  job_.set_step(state.step());
  job_.set_overflows(state.overflows());
  job_.set_skipped_steps(state.skipped_steps());
  job_.set_widened_steps(state.widened_steps());
  if (record_.has_plan() && can().has_fixed_inputs) {
    job_.set_total_steps(
        static_cast<int32_t>(TotalSteps(job_.spec(), record_.plan().train().rows(), state)));
  }
  v1::JobRecord::Highest& highest = *record_.mutable_highest();
  // A new step is what earns a job its restarts back.
  if (state.step() > highest.step()) {
    record_.set_fruitless_restarts(0);
    record_.clear_storage_waits();
  }
  highest.set_step(std::max(highest.step(), state.step()));
  highest.set_overflows(std::max(highest.overflows(), state.overflows()));
  highest.set_skipped_steps(std::max(highest.skipped_steps(), state.skipped_steps()));
  highest.set_widened_steps(std::max(highest.widened_steps(), state.widened_steps()));
  highest.set_target_tokens(std::max(highest.target_tokens(), state.target_tokens()));
}

void Lifecycle::SetState(Job::State state, const std::string& reason) {
  job_.set_state(state);
  job_.set_state_reason(reason);
  // Time spent queued or stopped does not count against goodput.
  if ((state == Job::QUEUED || IsStopped(state)) && record_.has_active_since()) {
    record_.set_active_seconds(record_.active_seconds() +
                               absl::ToDoubleSeconds(now_ - FromProto(record_.active_since())));
    record_.clear_active_since();
  }
  if (state == Job::QUEUED || IsStopped(state)) record_.clear_progress_time();
  record_.clear_waiting_since();
  if (state == Job::QUEUED) *record_.mutable_waiting_since() = ToProto(now_);
  job_.clear_end_time();
  if (!IsStopped(state)) return;
  if (state != Job::PAUSED) *job_.mutable_end_time() = ToProto(now_);
  *record_.mutable_stop_time() = ToProto(now_);
  record_.clear_pause_reason();
  record_.clear_fault_time();
  record_.clear_claims_slots();
  Note(v1::Event::STATE_CHANGED, absl::StrCat(Job::State_Name(state), ". ", reason));
}

void Lifecycle::Note(v1::Event::Kind kind, const std::string& message) {
  v1::Event event;
  event.set_kind(kind);
  event.set_step(job_.step());
  event.set_message(message);
  Note(std::move(event));
}

void Lifecycle::Note(v1::Event event) {
  record_.set_events(record_.events() + 1);
  event.set_number(record_.events());
  *event.mutable_time() = ToProto(now_);
  event.set_attempt(job_.attempts_size());
  store_.AddEvent(job_.id(), event);
}

}  // namespace ballast
