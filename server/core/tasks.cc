#include "server/core/tasks.h"

#include "common/job_folder.h"

namespace ballast {
namespace {

using Running = v1::JobRecord::Running;

v1::Assignment AssignmentOf(const v1::JobRecord& record) {
  const v1::Job& job = record.job();
  const Running& running = record.running();
  v1::Assignment assignment;
  assignment.set_job_id(job.id());
  assignment.set_attempt(job.attempts_size());
  *assignment.mutable_spec() = job.spec();
  *assignment.mutable_plan() = record.plan();
  *assignment.mutable_layout() = record.layout();
  assignment.set_folder(AttemptFolder(job.folder(), job.attempts_size()));
  assignment.set_checkpoint(running.checkpoint());
  assignment.set_checkpoint_step(running.checkpoint_step());
  if (running.has_snapshot()) *assignment.mutable_snapshot() = running.snapshot();
  assignment.set_unsaved_seconds(running.unsaved_seconds());
  *assignment.mutable_batches_to_skip() = record.batches_to_skip();
  return assignment;
}

}  // namespace

v1::Task TaskOf(const v1::JobRecord& record, const std::string& cache_folder) {
  const v1::Job& job = record.job();
  v1::Task task;
  task.set_job_id(job.id());
  task.set_number(record.running().task());
  task.set_order(record.running().order());
  task.set_job_folder(job.folder());
  if (record.running().kind() == Running::PREPARATION) {
    v1::PlanRequest& request = *task.mutable_prepare();
    *request.mutable_spec() = job.spec();
    request.set_cache_folder(cache_folder);
    if (record.has_plan()) *request.mutable_previous() = record.plan();
    request.set_job_id(job.id());
    request.set_folder(TaskFolder(job.folder(), task.number()));
  } else if (record.running().kind() == Running::RESCUE) {
    v1::Rescue& rescue = *task.mutable_rescue();
    *rescue.mutable_assignment() = AssignmentOf(record);
    rescue.set_folder(TaskFolder(job.folder(), task.number()));
    rescue.set_known_step(job.step());
  } else {
    *task.mutable_train() = AssignmentOf(record);
    for (const v1::Attempt::Rank& rank : job.attempts().rbegin()->ranks())
      task.add_devices(rank.device());
  }
  return task;
}

std::string SnapshotNode(const v1::JobRecord& record) {
  return record.has_snapshot() ? record.job().attempts().rbegin()->ranks(0).node() : "";
}

}  // namespace ballast
