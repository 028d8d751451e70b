#include "server/core/lifecycle.h"

#include <algorithm>
#include <ranges>

#include "common/job_folder.h"
#include "common/spec.h"
#include "common/units.h"

namespace ballast {

using v1::Job;

void Lifecycle::StartPreparation(const std::string& node) {
  Issue(node, /*training=*/false);
  SetState(Job::PREPARING, "Checking the model and preparing the data.");
}

void Lifecycle::StartAttempt(const Placement& placement) {
  const std::optional<StoredCheckpoint> checkpoint = Rewind();
  Issue(placement.node, /*training=*/true);
  const bool on_cpu = placement.devices.front() == "cpu";
  record_.mutable_layout()->set_device(on_cpu ? "cpu" : "cuda");
  if (checkpoint) record_.mutable_running()->set_restore_from(checkpoint->checkpoint.path());

  v1::Attempt& next = *job_.add_attempts();
  next.set_number(job_.attempts_size());
  *next.mutable_start_time() = ToProto(now_);
  next.set_start_step(job_.step());
  next.set_end_step(job_.step());
  next.set_restored_from(checkpoint ? v1::Attempt::CHECKPOINT : v1::Attempt::NOTHING);
  next.set_micro_batch_size(record_.layout().micro_batch_size());
  next.set_sharding(record_.layout().sharding());
  next.set_recompute_activations(job_.spec().training().recompute_activations());
  for (const std::string& device : placement.devices) {
    v1::Attempt::Rank& rank = *next.add_ranks();
    rank.set_rank(next.ranks_size() - 1);
    rank.set_node(placement.node);
    rank.set_device(device);
  }
  Note(v1::Event::ATTEMPT_STARTED,
       absl::StrCat("Attempt ", next.number(), " starts on ",
                    Count(next.ranks_size(), on_cpu ? "CPU slot" : "GPU"), " of ", placement.node,
                    checkpoint ? absl::StrCat(", from the checkpoint of step ", job_.step()) : "",
                    "."));
  if (job_.state() != Job::RECOVERING) SetState(Job::RUNNING, "Loading the model.");
}

void Lifecycle::Save() {
  double active = record_.active_seconds();
  if (record_.has_active_since()) {
    active += absl::ToDoubleSeconds(now_ - FromProto(record_.active_since()));
  }
  job_.set_goodput(active > 0 ? std::clamp(record_.kept_seconds() / active, 0.0, 1.0) : 0);
  store_.UpdateJob(record_);
  if (!job_.attempts().empty()) store_.PutAttempt(job_.id(), attempt());
}

void Lifecycle::Issue(const std::string& node, bool training) {
  record_.set_tasks_issued(record_.tasks_issued() + 1);
  record_.clear_not_before();
  v1::JobRecord::Running& running = *record_.mutable_running();
  running.set_task(record_.tasks_issued());
  running.set_node(node);
  running.set_order(v1::Task::RUN);
  running.set_training(training);
  effects_.nodes_with_new_orders.insert(node);
}

void Lifecycle::Order(v1::Task::Order order, const std::string& reason) {
  record_.mutable_running()->set_order(order);
  job_.set_state_reason(reason);
  effects_.nodes_with_new_orders.insert(record_.running().node());
}

void Lifecycle::Release() {
  effects_.nodes_with_new_orders.insert(record_.running().node());
  record_.clear_running();
}

std::optional<StoredCheckpoint> Lifecycle::NewestCheckpoint() {
  std::vector<StoredCheckpoint> all = store_.ListCheckpoints(job_.id());
  for (StoredCheckpoint& stored : all | std::views::reverse) {
    if (stored.checkpoint.state() == v1::Checkpoint::COMMITTED) return std::move(stored);
  }
  return std::nullopt;
}

std::optional<StoredCheckpoint> Lifecycle::Rewind() {
  std::optional<StoredCheckpoint> checkpoint = NewestCheckpoint();
  Adopt(checkpoint ? checkpoint->state : v1::TrainState());
  record_.set_kept_seconds(record_.kept_seconds() -
                           store_.DeleteStepsAfter(job_.id(), job_.step()));
  const std::vector<v1::Step> last = store_.ListSteps(job_.id(), job_.step() - 1, 1);
  record_.clear_last_checkpoint_time();
  if (checkpoint) *record_.mutable_last_checkpoint_time() = checkpoint->checkpoint.create_time();
  record_.clear_last_step();
  if (!last.empty()) *record_.mutable_last_step() = last.front();
  return checkpoint;
}

void Lifecycle::Adopt(const v1::TrainState& state) {
  *record_.mutable_state() = state;
  job_.set_step(state.step());
  job_.set_overflows(state.overflows());
  job_.set_skipped_steps(state.skipped_steps());
  job_.set_widened_steps(state.widened_steps());
  if (record_.has_plan()) {
    job_.set_total_steps(
        static_cast<int32_t>(TotalSteps(job_.spec(), record_.plan().train().rows(), state)));
  }
  v1::JobRecord::Highest& highest = *record_.mutable_highest();
  // A new step is what earns a job its restarts back.
  if (state.step() > highest.step()) record_.set_fruitless_restarts(0);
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
  job_.clear_end_time();
  if (!IsStopped(state)) return;
  if (state != Job::PAUSED) *job_.mutable_end_time() = ToProto(now_);
  record_.clear_fault_time();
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

v1::Task TaskOf(const v1::JobRecord& record, const std::string& cache_folder) {
  const Job& job = record.job();
  v1::Task task;
  task.set_job_id(job.id());
  task.set_number(record.running().task());
  task.set_order(record.running().order());
  task.set_job_folder(job.folder());
  if (!record.running().training()) {
    v1::PlanRequest& request = *task.mutable_prepare();
    *request.mutable_spec() = job.spec();
    request.set_cache_folder(cache_folder);
    if (record.has_plan()) *request.mutable_previous() = record.plan();
    return task;
  }
  v1::Assignment& assignment = *task.mutable_train();
  assignment.set_job_id(job.id());
  assignment.set_attempt(job.attempts_size());
  *assignment.mutable_spec() = job.spec();
  *assignment.mutable_plan() = record.plan();
  *assignment.mutable_layout() = record.layout();
  assignment.set_folder(AttemptFolder(job.folder(), job.attempts_size()));
  assignment.set_restore_from(record.running().restore_from());
  for (const v1::Attempt::Rank& rank : job.attempts().rbegin()->ranks()) {
    task.add_devices(rank.device());
  }
  return task;
}

}  // namespace ballast
