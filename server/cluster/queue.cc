// Cluster: what starts next, and what makes way for it.
#include <algorithm>

#include "common/base/units.h"
#include "common/job/abilities.h"
#include "common/job/spec.h"
#include "server/cluster/cluster.h"
#include "server/job/orders.h"
#include "server/job/replay.h"

namespace ballast {
namespace {

using v1::Attempt;

// Preparation holds no slot, but it does use the node's cores and disk.
constexpr int kPreparationsPerNode = 4;
// So that a node that comes and goes does not keep a job from training.
constexpr absl::Duration kTrainBeforeGrowing = absl::Seconds(10);

bool IsLeaving(const Running& running) {
  return running.order() != v1::Task::RUN || running.yield_cause() != Attempt::CAUSE_UNSPECIFIED;
}

bool MayYield(const Running& running, absl::Time now) {
  return !running.aborting() && now >= FromProto(running.no_yield_before());
}

// Otherwise a preemption would cost it all its work.
bool CanResume(const v1::JobRecord& record) {
  const v1::JobSpec& spec = record.job().spec();
  if (spec.recovery().has_resumable()) return spec.recovery().resumable();
  return AbilitiesOf(spec).resumes || record.script_listens() || record.job().stored_bytes() > 0;
}

bool ReadsInPlace(const v1::JobRecord& record) {
  v1::JobSpec spec = record.job().spec();
  return record.plan_unshared() || (record.has_origin() && !IsUploaded(record.origin().plan())) ||
         std::ranges::any_of(InputFieldsOf(spec), [&](const InputField& field) {
           return !IsS3(*field.path) && UploadOf(record.uploads(), *field.path) == nullptr;
         });
}

Demand DemandOf(const v1::JobRecord& record) {
  const v1::Job& job = record.job();
  const std::string& chosen = record.layout().device();
  const v1::JobSpec& spec = SpecToRun(record);
  return {.ranks = spec.resources().ranks(),
          .device = chosen.empty() ? spec.resources().device() : chosen,
          .id = job.id(),
          .user = job.user(),
          .priority = job.spec().priority(),
          .min_ranks = MinRanks(spec),
          .max_slots = record.max_slots(),
          .claims = record.claims_slots(),
          .recovering = job.state() == v1::Job::RECOVERING,
          .queued = FromProto(record.queue_time()),
          .preferred = record.has_snapshot() ? LastSpread(record) : Spread(),
          .command = NeedsCommandNode(job.spec()),
          .resumable = CanResume(record),
          .avoided = record.avoided_node()};
}

}  // namespace

std::vector<Capacity> Cluster::Capacities() const {
  auto used = DevicesInUse();
  std::vector<Capacity> capacities;
  for (const auto& [name, state] : nodes_) {
    if (StateOf(state) != v1::Node::READY) continue;
    const v1::Node& node = state.record.node();
    const std::vector<std::string_view>& taken = used[name];
    Capacity& capacity = capacities.emplace_back();
    capacity.node = name;
    capacity.cpu_slots = node.cpu_slots();
    capacity.free_cpu_slots = node.cpu_slots() - static_cast<int>(std::ranges::count(taken, "cpu"));
    capacity.allows_commands = node.allows_commands();
    capacity.gpus = node.gpus_size();
    for (const v1::Gpu& gpu : node.gpus()) {
      const std::string device = absl::StrCat("cuda:", gpu.index());
      if (std::ranges::count(taken, device) == 0) capacity.free_gpus.push_back(device);
    }
  }
  return capacities;
}

std::vector<Holder> Cluster::Holders(absl::Time now) const {
  std::vector<Holder> holders;
  for (const auto& [id, record] : jobs_) {
    const Running& running = record.running();
    if (running.kind() != Running::ATTEMPT) continue;
    const v1::Job& job = record.job();
    const Attempt& attempt = *job.attempts().rbegin();
    const bool settled = running.yield_cause() == Attempt::RESIZED ||
                         (attempt.end_step() > attempt.start_step() &&
                          now - FromProto(attempt.start_time()) >= kTrainBeforeGrowing);
    Holder& holder = holders.emplace_back(Holder{
        .id = id,
        .ranks = attempt.ranks_size(),
        .on_gpus = attempt.ranks(0).device() != "cpu",
        .user = job.user(),
        .priority = job.spec().priority(),
        .passed = record.passed(),
        .started = FromProto(attempt.start_time()),
        .leaving = IsLeaving(running) && now >= FromProto(running.no_yield_before()),
        .may_yield = MayYield(running, now) && CanResume(record),
        .more_ranks = settled ? SpecToRun(record).resources().ranks() - attempt.ranks_size() : 0,
        .max_slots = record.max_slots(),
        .command = NeedsCommandNode(job.spec())});
    for (const Running::Part& part : running.parts()) {
      const NodeState& node = nodes_.at(part.node());
      if (StateOf(node) != v1::Node::READY) {
        holder.unusable_ranks += part.ranks();
      } else if (node.record.node().allows_commands()) {
        holder.open_ranks += part.ranks();
      }
    }
  }
  return holders;
}

void Cluster::Schedule(absl::Time now) {
  wants_schedule_ = false;
  AdvanceSweeps(now);
  AdvanceExports(now);
  active_jobs_ = 0;
  std::vector<v1::JobRecord*> unprepared;
  std::vector<v1::JobRecord*> prepared;
  bool any_shrunk = false;
  for (auto& [id, record] : jobs_) {
    const v1::Job& job = record.job();
    if (IsStopped(job.state())) continue;
    ++active_jobs_;
    ClearNodes(record, now);
    if (record.held() && !AwaitsTrunk(record)) Release(record, now);
    const Stage stage = StageOf(record, now);
    if (stage == Stage::kAwaitingPreparation) unprepared.push_back(&record);
    if (stage == Stage::kAwaitingSlots) prepared.push_back(&record);
    if (stage == Stage::kTraining) {
      any_shrunk |= job.attempts().rbegin()->ranks_size() < job.spec().resources().ranks();
    }
  }
  std::ranges::stable_sort(unprepared, {}, [](const v1::JobRecord* record) {
    return std::pair(-int64_t{record->job().spec().priority()}, FromProto(record->queue_time()));
  });
  if (!unprepared.empty()) SchedulePreparations(unprepared, now);
  if (!prepared.empty() || any_shrunk) ScheduleAttempts(prepared, now);
}

// Gets the job's state off nodes that it will not restart on.
void Cluster::ClearNodes(v1::JobRecord& record, absl::Time now) {
  const auto goes = [&](const auto& share) {
    const v1::NodeRecord& node = nodes_.at(share.first).record;
    return node.leaving() || node.held() != v1::Node::STATE_UNSPECIFIED;
  };
  const auto is_blind = [&](const auto& share) {
    return nodes_.at(share.first).record.storage_unseen();
  };
  const bool waits =
      record.unsearched() || (record.storage_waits() > 0 && IsBackingOff(record, now));
  const bool can_save =
      record.has_snapshot() && !waits && std::ranges::none_of(SaversOf(record), is_blind);
  if (StageOf(record, now) == Stage::kPausing && !record.has_running()) {
    if (record.has_snapshot() ? can_save : !record.unsearched()) {
      Edit(record, now, [](JobEdit& edit) {
        StopJob(edit, {.state = v1::Job::PAUSED, .reason = edit.record.pause_reason()});
      });
    }
  } else if (can_save && std::ranges::any_of(SaversOf(record), goes)) {
    Edit(record, now, SaveSnapshot);
  }
  const Running& running = record.running();
  if (running.kind() != Running::ATTEMPT || IsLeaving(running) || !MayYield(running, now)) return;
  for (const Running::Part& part : running.parts()) {
    if (!nodes_.at(part.node()).record.evicting()) continue;
    Edit(record, now, [&](JobEdit& edit) {
      AskToYield(edit, Attempt::PREEMPTED, "because " + part.node() + " is being drained");
    });
    return;
  }
}

std::string Cluster::HeldNode() const {
  for (const auto& [name, node] : nodes_) {
    if (node.session != 0 && node.record.held() != v1::Node::STATE_UNSPECIFIED) {
      return absl::StrCat(" ", name, " takes none: ", node.record.held_reason(), ".");
    }
  }
  return "";
}

std::string Cluster::UnusableGpus() const {
  for (const auto& [name, state] : nodes_) {
    const v1::Node& node = state.record.node();
    if (state.session != 0 && !node.gpu_problems().empty()) {
      return absl::StrCat(" On ", name, ": ", node.gpu_problems(0));
    }
  }
  return "";
}

void Cluster::SchedulePreparations(const std::vector<v1::JobRecord*>& queue, absl::Time now) {
  std::map<std::string, int> load;
  for (const auto& [name, node] : nodes_) {
    if (StateOf(node) == v1::Node::READY) load[name] = 0;
  }
  for (const auto& [id, record] : jobs_) {
    if (record.running().kind() != Running::PREPARATION) continue;
    if (const auto node = load.find(record.running().parts(0).node()); node != load.end())
      ++node->second;
  }
  std::set<std::pair<int, std::string>> lightest;
  for (const auto& [name, count] : load) lightest.emplace(count, name);
  // A command is looked for on a node of the kind that will run it.
  std::set<std::string> open;
  std::map<bool, std::set<std::string>> open_by_kind;
  for (const auto& [name, count] : load) {
    const v1::Node& node = nodes_.at(name).record.node();
    if (!node.allows_commands()) continue;
    open.insert(name);
    if (node.gpus_size() > 0) open_by_kind[true].insert(name);
    if (node.cpu_slots() > 0) open_by_kind[false].insert(name);
  }
  const std::string held = HeldNode();
  const bool any_remote =
      std::ranges::any_of(load, [&](const auto& each) { return IsRemote(each.first); });
  for (v1::JobRecord* record : queue) {
    if (record->unsearched() || record->has_running()) continue;
    const v1::JobSpec& spec = record->job().spec();
    const std::string& device = spec.resources().device();
    const std::set<std::string>& kind =
        open_by_kind[device == "cuda" || (device == "auto" && !open_by_kind[true].empty())];
    const auto may_run = [&](const auto& each) {
      return !NeedsCommandNode(spec) || kind.contains(each.second);
    };
    // Files that were not uploaded are likelier to be seen where the storage folder is.
    const bool wants_folder =
        any_remote && ReadsInPlace(*record) && std::ranges::any_of(lightest, [&](const auto& each) {
          return may_run(each) && !IsRemote(each.second);
        });
    const auto chosen = std::ranges::find_if(lightest, [&](const auto& each) {
      return each.first >= kPreparationsPerNode ||
             (may_run(each) && !(wants_folder && IsRemote(each.second)));
    });
    if (IsBackingOff(*record, now)) {
      Explain(*record, "Waiting to try its preparation again.", now);
    } else if (lightest.empty()) {
      Explain(*record, absl::StrCat(kWaitingForANode, held), now);
    } else if (NeedsCommandNode(spec) && open.empty()) {
      Explain(*record, absl::StrCat(kWaitingForCommands, held), now);
    } else if (NeedsCommandNode(spec) && kind.empty()) {
      Explain(*record,
              absl::StrCat("Waiting for a node that allows commands and has ",
                           device == "cuda" ? "GPUs." + UnusableGpus() : "CPU slots.", held),
              now);
    } else if (chosen->first >= kPreparationsPerNode) {
      Explain(*record, "Waiting for other jobs to be prepared.", now);
    } else {
      const auto [count, node] = lightest.extract(chosen).value();
      Edit(*record, now, [&](JobEdit& edit) { StartPreparation(edit, node); });
      lightest.emplace(count + 1, node);
    }
  }
}

void Cluster::ScheduleAttempts(const std::vector<v1::JobRecord*>& queue, absl::Time now) {
  std::vector<Demand> demands;
  demands.reserve(queue.size());
  for (const v1::JobRecord* record : queue) demands.push_back(DemandOf(*record));
  Decisions schedule = Place(demands, Capacities(), Holders(now));
  const std::string held = HeldNode();
  const std::string unusable = UnusableGpus();
  for (size_t i = 0; i < queue.size(); ++i) {
    if (schedule.placements[i].lacks_nodes) {
      schedule.placements[i].reason += held + (demands[i].device == "cpu" ? "" : unusable);
    }
    ApplyPlacement(*queue[i], schedule.placements[i], now);
  }
  for (const std::string& id : schedule.growing) {
    Edit(jobs_.at(id), now,
         [](JobEdit& edit) { AskToYield(edit, Attempt::RESIZED, "to go on with more ranks"); });
  }
}

void Cluster::ApplyPlacement(v1::JobRecord& record, const Placement& placement, absl::Time now) {
  // One that is not ready was placed all the same, which keeps its slots from later jobs.
  if (IsBackingOff(record, now) || record.has_running() || record.unsearched()) return;
  // A job that goes first only to get its slots still owes them to the one that it passed.
  const bool owes = record.claims_slots() || record.job().state() == v1::Job::RECOVERING;
  if (!placement.passed.empty() || !owes) record.set_passed(placement.passed);
  if (placement.shares.empty()) {
    record.set_claims_slots(placement.claims);
    Explain(record, placement.reason, now);
    // The wait may be long, and some shards are down to one copy.
    if (record.snapshot_scattered()) Edit(record, now, SaveSnapshot);
    for (const std::string& victim : placement.victims) {
      Edit(jobs_.at(victim), now, [&](JobEdit& edit) {
        AskToYield(edit, Attempt::PREEMPTED, "to make way for " + record.job().id());
      });
    }
    return;
  }
  const auto is_remote = [&](const Share& share) { return IsRemote(share.node); };
  if (std::ranges::any_of(placement.shares, is_remote) && !IsUploaded(record.plan())) {
    return Edit(record, now, [](JobEdit& edit) {
      SaveSnapshot(edit);
      edit.record.set_plan_outdated(true);
      edit.record.set_plan_unshared(true);
    });
  }
  const std::string& first = placement.shares.front().node;
  Edit(record, now, [&](JobEdit& edit) {
    StartAttempt(edit, placement.shares, nodes_.at(first).record.node().address());
    const bool settles = record.job().spec().resources().device() == "auto" &&
                         record.layout().device() == "cpu" && record.job().attempts_size() == 1;
    if (const std::string why = settles ? UnusableGpus() : ""; !why.empty()) {
      edit.Note(v1::Event::WARNING, "This job runs on CPUs, because no GPU can be used." + why);
    }
  });
}

void Cluster::Explain(v1::JobRecord& record, const std::string& reason, absl::Time now) {
  if (record.job().state_reason() == reason) return;
  record.mutable_job()->set_state_reason(reason);
  Open(record, now).Save();
}

}  // namespace ballast
