// Cluster: who holds which slots, and what starts next.
#include <algorithm>

#include "common/units.h"
#include "server/core/cluster.h"
#include "server/core/tasks.h"

namespace ballast {
namespace {

using Running = v1::JobRecord::Running;

// Preparation holds no slot, but it does use the node's cores and disk.
constexpr int kPreparationsPerNode = 4;

bool IsBackingOff(const v1::JobRecord& record, absl::Time now) {
  return record.has_not_before() && now < FromProto(record.not_before());
}

}  // namespace

std::map<std::string, std::multiset<std::string>> Cluster::DevicesInUse() const {
  std::map<std::string, std::multiset<std::string>> used;
  for (const auto& [id, record] : jobs_) {
    if (record.running().kind() != Running::ATTEMPT) continue;
    for (const v1::Attempt::Rank& rank : record.job().attempts().rbegin()->ranks()) {
      used[rank.node()].insert(rank.device());
    }
  }
  return used;
}

std::vector<v1::Node> Cluster::Nodes() const {
  auto used = DevicesInUse();
  std::vector<v1::Node> nodes;
  for (const auto& [name, state] : nodes_) {
    v1::Node& node = nodes.emplace_back(state.record.node());
    node.set_state(state.leaving ? v1::Node::LEAVING : v1::Node::READY);
    if (state.session == 0) node.set_state(v1::Node::DISCONNECTED);
    node.set_used_cpu_slots(static_cast<int32_t>(used[name].count("cpu")));
    node.set_used_gpus(static_cast<int32_t>(used[name].size()) - node.used_cpu_slots());
  }
  return nodes;
}

std::vector<Capacity> Cluster::Capacities() const {
  auto used = DevicesInUse();
  std::vector<Capacity> capacities;
  for (const v1::Node& node : Nodes()) {
    if (node.state() != v1::Node::READY) continue;
    Capacity& capacity = capacities.emplace_back();
    capacity.node = node.name();
    capacity.cpu_slots = node.cpu_slots();
    capacity.free_cpu_slots = node.cpu_slots() - node.used_cpu_slots();
    capacity.gpus = node.gpus_size();
    for (const v1::Gpu& gpu : node.gpus()) {
      const std::string device = absl::StrCat("cuda:", gpu.index());
      if (!used[node.name()].contains(device)) capacity.free_gpus.push_back(device);
    }
  }
  return capacities;
}

void Cluster::Schedule(absl::Time now) {
  std::vector<v1::JobRecord*> waiting;
  for (auto& [id, record] : jobs_) {
    if (record.has_snapshot() && nodes_.at(SnapshotNode(record)).leaving) {
      Lifecycle lifecycle = Open(record, now);
      lifecycle.SaveSnapshot();
      lifecycle.Save();
    }
    const bool restarts_after_rescue = record.running().kind() == Running::RESCUE &&
                                       record.running().stop_state() == v1::Job::STATE_UNSPECIFIED;
    if (!IsStopped(record.job().state()) && (!record.has_running() || restarts_after_rescue)) {
      waiting.push_back(&record);
    }
  }
  if (waiting.empty()) return;
  // A job that crashed goes first, so it does not lose its slots.
  std::ranges::stable_sort(waiting, {}, [](const v1::JobRecord* record) {
    return std::pair(record->job().state() != v1::Job::RECOVERING, FromProto(record->queue_time()));
  });
  std::vector<v1::JobRecord*> unprepared;
  std::vector<v1::JobRecord*> prepared;
  for (v1::JobRecord* record : waiting) {
    (record->has_plan() && !record->plan_outdated() ? prepared : unprepared).push_back(record);
  }
  SchedulePreparations(unprepared, now);
  ScheduleAttempts(prepared, now);
}

void Cluster::SchedulePreparations(const std::vector<v1::JobRecord*>& queue, absl::Time now) {
  std::map<std::string, int> load;
  for (const Capacity& capacity : Capacities()) load[capacity.node] = 0;
  for (const auto& [id, record] : jobs_) {
    const auto node = load.find(record.running().node());
    if (node != load.end() && record.running().kind() == Running::PREPARATION) ++node->second;
  }
  for (v1::JobRecord* record : queue) {
    const auto least =
        std::ranges::min_element(load, {}, [](const auto& node) { return node.second; });
    if (IsBackingOff(*record, now)) {
      Explain(*record, "Waiting to try its preparation again.", now);
    } else if (least == load.end()) {
      Explain(*record, "Waiting for an agent to connect.", now);
    } else if (least->second >= kPreparationsPerNode) {
      Explain(*record, "Waiting for other jobs to be prepared.", now);
    } else {
      ++least->second;
      Lifecycle lifecycle = Open(*record, now);
      lifecycle.StartPreparation(least->first);
      lifecycle.Save();
    }
  }
}

void Cluster::ScheduleAttempts(const std::vector<v1::JobRecord*>& queue, absl::Time now) {
  std::vector<Demand> demands;
  for (const v1::JobRecord* record : queue) {
    const v1::ResourceSpec& resources = record->job().spec().resources();
    const std::string& chosen = record->layout().device();
    demands.push_back({.ranks = resources.ranks(),
                       .device = chosen.empty() ? resources.device() : chosen,
                       .preferred_node = SnapshotNode(*record)});
  }
  const std::vector<Placement> placements = Place(demands, Capacities());
  for (size_t i = 0; i < queue.size(); ++i) {
    // One that is not ready was placed all the same, which keeps its slots from later jobs.
    if (IsBackingOff(*queue[i], now) || queue[i]->has_running()) continue;
    if (placements[i].node.empty()) {
      Explain(*queue[i], placements[i].reason, now);
      continue;
    }
    Lifecycle lifecycle = Open(*queue[i], now);
    if (queue[i]->unsearched()) {
      lifecycle.StartSearch(placements[i].node);
    } else {
      lifecycle.StartAttempt(placements[i]);
    }
    lifecycle.Save();
  }
}

void Cluster::Explain(v1::JobRecord& record, const std::string& reason, absl::Time now) {
  if (record.job().state_reason() == reason) return;
  record.mutable_job()->set_state_reason(reason);
  Open(record, now).Save();
}

}  // namespace ballast
