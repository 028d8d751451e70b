#include "server/job/tasks.h"

#include <algorithm>

#include "common/checkpoint/snapshot_slot.h"
#include "common/job/abilities.h"
#include "common/job/environment.h"
#include "common/job/room_watch.h"
#include "common/storage/job_folder.h"
#include "server/job/holders.h"
#include "server/job/replay.h"
#include "server/recovery/diagnosis.h"

namespace ballast {
namespace {

using Running = v1::JobRecord::Running;

v1::Assignment AssignmentOf(const v1::JobRecord& record) {
  const v1::Job& job = record.job();
  const Running& running = record.running();
  v1::Assignment assignment;
  assignment.set_job_id(job.id());
  assignment.set_attempt(job.attempts_size());
  (*assignment.mutable_spec() = SpecToRun(record)).clear_notify();
  const Running::Part& last = *running.parts().rbegin();
  assignment.mutable_spec()->mutable_resources()->set_ranks(last.first_rank() + last.ranks());
  assignment.set_staged(running.staged());
  assignment.mutable_spec()->mutable_resources()->clear_min_ranks();
  *assignment.mutable_plan() = record.plan();
  *assignment.mutable_layout() = record.layout();
  assignment.set_folder(AttemptFolder(job.folder(), job.attempts_size()));
  assignment.set_checkpoint(running.checkpoint());
  assignment.set_checkpoint_step(running.checkpoint_step());
  if (running.has_snapshot()) *assignment.mutable_snapshot() = running.snapshot();
  assignment.set_unsaved_seconds(running.unsaved_seconds());
  *assignment.mutable_batches_to_skip() = record.batches_to_skip();
  assignment.set_stop_step(running.stop_step());
  assignment.set_evaluates_stop_step(running.stop_step() == PauseStep(record));
  return assignment;
}

void NamePeers(const v1::JobRecord& record, const Running::Part& part, v1::Task& task) {
  const Running& running = record.running();
  const auto& parts = running.parts();
  for (int index = 0; index < parts.size(); ++index) {
    if (&parts[index] == &part) {
      const std::string& next = parts[(index + 1) % parts.size()].node();
      if (running.kind() == Running::ATTEMPT && next != part.node())
        task.mutable_copy_to()->set_node(next);
    } else if (running.staged() && part.first_rank() == 0) {
      v1::Peer& peer = *task.add_peers();
      peer.set_node(parts[index].node());
      for (int rank = 0; rank < parts[index].ranks(); ++rank)
        peer.add_ranks(parts[index].first_rank() + rank);
    }
  }
  if (!running.snapshot_scattered()) return;
  task.set_snapshot_shards(ShardsOf(record, running.snapshot()));
  for (const v1::HeldSnapshot& held : record.holders()) {
    if (!IsSameSnapshot(held.snapshot(), running.snapshot())) continue;
    v1::Peer& holder = *task.add_holders();
    holder.set_node(held.node());
    *holder.mutable_ranks() = held.shards();
  }
}

}  // namespace

Running::Part* PartOn(v1::JobRecord& record, const std::string& node) {
  return const_cast<Running::Part*>(PartOn(std::as_const(record), node));
}

const Running::Part* PartOn(const v1::JobRecord& record, const std::string& node) {
  const auto& parts = record.running().parts();
  const auto part = std::ranges::find(parts, node, &Running::Part::node);
  return part == parts.end() ? nullptr : &*part;
}

std::optional<v1::Task> TaskOn(const v1::JobRecord& record, const std::string& node,
                               const Storage& storage) {
  const v1::Job& job = record.job();
  const Running& running = record.running();
  const Running::Part* part = PartOn(record, node);
  if (part == nullptr || part->ended()) return std::nullopt;
  v1::Task task;
  task.set_job_id(job.id());
  task.set_number(running.task());
  task.set_order(running.aborting() ? v1::Task::KILL : running.order());
  task.set_job_folder(job.folder());
  // An old job may lie in a storage folder that the server used to have.
  if (Path(job.folder()) == storage.folder / job.id()) task.set_storage_id(storage.id);
  task.set_first_rank(part->first_rank());
  task.set_storage(storage.folder);
  task.set_staged(running.staged());
  *task.mutable_uploads() = record.uploads();
  NamePeers(record, *part, task);
  if (record.has_environment()) {
    Environment environment = FromProto(record.environment());
    // The server alone speaks to trackers, but for a script's own calls.
    if (!AbilitiesOf(job.spec()).runs_user_code)
      std::erase_if(environment, [](const auto& each) { return IsTrackerSetting(each.first); });
    *task.mutable_environment() = ToProto(environment);
  }
  if (running.kind() == Running::PREPARATION) {
    v1::PlanRequest& request = *task.mutable_prepare();
    (*request.mutable_spec() = job.spec()).clear_notify();
    if (record.has_origin()) *request.mutable_origin() = record.origin();
    request.set_cache_folder(CacheFolder(storage.folder));
    request.set_cache_limit_bytes(storage.cache_bytes);
    request.set_inputs_folder(InputsFolder(job.folder()));
    if (record.has_plan()) *request.mutable_previous() = record.plan();
    task.set_upload_only(record.plan_unshared());
    request.set_job_id(job.id());
    request.set_folder(TaskFolder(job.folder(), task.number()));
    return task;
  }
  if (running.kind() == Running::RESCUE) {
    v1::Rescue& rescue = *task.mutable_rescue();
    *rescue.mutable_assignment() = AssignmentOf(record);
    rescue.set_folder(TaskFolder(job.folder(), task.number()));
    rescue.set_first_rank(part->first_rank());
    rescue.set_ranks(part->ranks());
    return task;
  }
  if (part->first_rank() == 0) {
    task.set_yields(running.yields());
    task.set_wait(running.waits_for_files() &&
                  !std::ranges::all_of(running.parts(), &Running::Part::ready));
  } else if (running.rendezvous_port() == 0) {
    if (!running.waits_for_files()) return std::nullopt;
    task.set_wait(true);
  } else {
    task.set_rendezvous_address(running.rendezvous_address());
    task.set_rendezvous_port(running.rendezvous_port());
    task.set_rendezvous_secret(running.rendezvous_secret());
  }
  if (AbilitiesOf(job.spec()).runs_user_code) {
    // A script that does not listen is signalled on all its nodes at once.
    task.set_yields(running.yields());
    task.set_terminate(WasSignalled(running.outcome()));
    task.set_nodes(running.parts_size());
    task.set_node_rank(
        static_cast<int32_t>(std::ranges::count_if(running.parts(), [&](const auto& each) {
          return each.first_rank() < part->first_rank();
        })));
  }
  *task.mutable_train() = AssignmentOf(record);
  if (const v1::Layout::Crowded& crowded = record.layout().crowded(); crowded.node() == node) {
    task.set_wanted_room_bytes(ClearlyMoreThan(crowded.room_bytes()));
  }
  for (int index = 0; index < part->ranks(); ++index) {
    task.add_devices(job.attempts().rbegin()->ranks(part->first_rank() + index).device());
  }
  return task;
}

Spread LastSpread(const v1::JobRecord& record) {
  Spread spread;
  if (record.job().attempts().empty()) return spread;
  for (const v1::Attempt::Rank& rank : record.job().attempts().rbegin()->ranks()) {
    if (spread.empty() || spread.back().first != rank.node()) spread.emplace_back(rank.node(), 0);
    ++spread.back().second;
  }
  return spread;
}

}  // namespace ballast
