// Cluster: agents' streams, and which nodes take work.
#include <algorithm>
#include <ranges>

#include "common/base/units.h"
#include "common/job/abilities.h"
#include "common/job/spec.h"
#include "common/rpc/rpc.h"
#include "server/cluster/cluster.h"
#include "server/job/orders.h"
#include "server/job/reports.h"
#include "server/job/task_end.h"

namespace ballast {
namespace {

using v1::Node;

// A node that is blamed for this many faults within the window is set aside.
constexpr int kMostFaults = 3;
constexpr absl::Duration kFaultWindow = absl::Hours(1);
constexpr size_t kMaxNameBytes = 253;
constexpr int kMaxSlots = 65536;

absl::Status NoSuchNode(const std::string& name) {
  return absl::NotFoundError(
      absl::StrCat("There is no node \"", name, "\". `ballast nodes` lists them."));
}

// Hangs too, within the window.
int CrashesOn(const std::string& node, const v1::Job& job, absl::Time now) {
  return static_cast<int>(std::ranges::count_if(job.attempts(), [&](const v1::Attempt& each) {
    return (each.cause() == v1::Attempt::CRASH || each.cause() == v1::Attempt::HANG) &&
           each.has_culprit_rank() && each.culprit_rank() < each.ranks_size() &&
           each.ranks(each.culprit_rank()).node() == node &&
           now - FromProto(each.end_time()) <= kFaultWindow;
  }));
}

void TakeBack(v1::NodeRecord& node) {
  node.clear_held();
  node.clear_held_reason();
  node.clear_evicting();
  node.clear_storage_unseen();
  node.clear_outdated();
  node.clear_fault_times();
}

// An operator's drain outlasts the trouble.
void EndTrouble(v1::NodeRecord& node) {
  if (node.held() == Node::DRAINING && !node.outdated()) return node.clear_storage_unseen();
  TakeBack(node);
}

}  // namespace

Node::State StateOf(const Cluster::NodeState& node) {
  if (node.session == 0) return node.record.leaving() ? Node::LEFT : Node::DISCONNECTED;
  if (node.record.leaving()) return Node::LEAVING;
  return node.record.held() == Node::STATE_UNSPECIFIED ? Node::READY : node.record.held();
}

absl::StatusOr<int64_t> Cluster::Attach(const v1::Hello& hello, absl::Time now) {
  const bool outdated =
      hello.protocol_version() > 0 && hello.protocol_version() < kAgentProtocolVersion;
  if (hello.protocol_version() != kAgentProtocolVersion && !outdated) {
    return absl::FailedPreconditionError(absl::StrCat("The agent speaks protocol ",
                                                      hello.protocol_version(), ", the server ",
                                                      kAgentProtocolVersion, "."));
  }
  const std::string& name = hello.node().name();
  if (name.empty() || name.size() > kMaxNameBytes || hello.incarnation().empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("An agent must name itself, in at most ", kMaxNameBytes, " bytes."));
  }
  if (hello.node().cpu_slots() < 0 ||
      std::max(hello.node().cpu_slots(), hello.node().gpus_size()) > kMaxSlots) {
    return absl::FailedPreconditionError(
        absl::StrCat("A node may offer from 0 to ", kMaxSlots, " slots."));
  }
  NodeState& node = nodes_[name];
  if (node.record.incarnation() != hello.incarnation()) {
    if (node.session != 0) {
      return absl::AlreadyExistsError(
          absl::StrCat("Another agent is connected as ", name, ". Give this one its own --name."));
    }
    *node.record.mutable_node() = hello.node();
    LoseTasksOf(name, absl::StrCat("The agent of ", name, " died, and its ranks with it."),
                /*cut_off=*/false, now);
    node.record.set_incarnation(hello.incarnation());
    node.record.set_applied_sequence(0);
    if (node.record.storage_unseen() || node.record.outdated()) EndTrouble(node.record);
  } else if (hello.acknowledged() > node.record.applied_sequence()) {
    LoseTasksOf(name,
                absl::StrCat("The database is an older copy: it lacks reports of ", name, "."),
                /*cut_off=*/true, now);
  }
  // Its tasks go on, but its ranks could not join those of this release.
  if (outdated && node.record.held() == Node::STATE_UNSPECIFIED) {
    node.record.set_outdated(true);
    node.record.set_held(Node::DRAINING);
    node.record.set_held_reason("its agent is of an earlier release, until it is restarted");
  }
  node.record.set_applied_sequence(std::max(node.record.applied_sequence(), hello.acknowledged()));
  *node.record.mutable_node() = hello.node();
  if (!node.record.leaving()) *node.record.mutable_leave_time() = ToProto(now);
  node.record.set_leaving(hello.node().state() == Node::LEAVING);
  node.closed = false;
  store_.PutNode(node.record);
  node.session = ++sessions_;
  node.last_heard = now;
  effects_.nodes_with_new_orders.insert(name);
  wants_schedule_ = true;
  return node.session;
}

absl::Status Cluster::Receive(const std::string& node, int64_t session,
                              const v1::AgentMessage& message, absl::Time now) {
  if (!nodes_.contains(node) || nodes_.at(node).session != session) {
    return absl::AbortedError("This stream has been superseded.");
  }
  NodeState& state = nodes_.at(node);
  state.last_heard = now;
  const bool leaves = message.leaving() && !state.record.leaving();
  if (message.reports().empty() && !leaves) return absl::OkStatus();
  if (leaves) {
    state.record.set_leaving(wants_schedule_ = true);
    *state.record.mutable_leave_time() = ToProto(now);
  }

  std::set<v1::JobRecord*> changed;
  for (const v1::Report& report : message.reports()) {
    if (report.sequence() <= state.record.applied_sequence()) continue;
    state.record.set_applied_sequence(report.sequence());
    if (report.storage_seen() && state.record.storage_unseen()) {
      EndTrouble(state.record);
      effects_.nodes_with_new_orders.insert(node);
      wants_schedule_ = true;
    }
    if (report.has_probed()) TakeAnswer(node, report.probed());
    if (report.has_exported()) EndExport(node, report.exported(), now);
    const auto job = jobs_.find(report.job_id());
    if (job == jobs_.end() || PartOn(job->second, node) == nullptr) continue;
    if (report.has_late()) Open(job->second, now).Note(v1::Event::WARNING, report.late());
    if (!report.ended().storage_unseen().empty()) {
      state.record.set_storage_unseen(true);
      effects_.nodes_with_new_orders.insert(node);
      if (state.record.held() == Node::STATE_UNSPECIFIED) {
        SetAside(state, report.ended().storage_unseen(), job->second, now);
      }
    }
    JobEdit edit = Open(job->second, now);
    const Running before = report.has_ended() ? job->second.running() : Running();
    ApplyReport(edit, node, report);
    CountFaults(job->second, now);
    if (report.has_ended() || report.has_peer_refused()) LoseClearlyDead(job->second, now);
    if (before.task() != job->second.running().task()) NoteLateHandOver(job->second, before, now);
    changed.insert(&job->second);
    wants_schedule_ = wants_schedule_ || report.has_ended() || report.has_peer_refused();
  }
  for (v1::JobRecord* record : changed) Open(*record, now).Save();
  store_.PutNode(state.record);
  effects_.heard_nodes.insert(node);
  return absl::OkStatus();
}

bool Cluster::IsRemote(const std::string& node) const {
  const Node::Access access = nodes_.at(node).record.node().storage_access();
  return access == Node::BUCKET || access == Node::SERVER;
}

void Cluster::CountFaults(v1::JobRecord& record, absl::Time now) {
  for (const std::string& name : std::exchange(effects_.faulty_nodes, {})) {
    // A node that fails now and then is better than none.
    int others = 0;
    for (const Capacity& other : Capacities()) {
      if (NeedsCommandNode(record.job().spec()) && !other.allows_commands) continue;
      if (other.node != name) others += other.total(record.layout().device() == "cuda");
    }
    const bool dispensable = others >= MinRanks(record.job().spec());
    // Failing again may be the job's own trouble, so it counts once and only the job keeps away.
    const bool lost = record.job().attempts().rbegin()->cause() == v1::Attempt::NODE_LOST;
    const int faults = std::max(CrashesOn(name, record.job(), now), record.fruitless_restarts());
    if (!lost && faults > 1) {
      if (faults >= kMostFaults && dispensable && !record.has_running()) {
        record.set_avoided_node(name);
        JobEdit edit = Open(record, now);
        SaveSnapshot(edit);
      }
      continue;
    }
    // A job that fails wherever it goes must not empty the cluster.
    if (now - FromProto(record.set_aside_time()) < kFaultWindow) continue;
    NodeState& node = nodes_.at(name);
    auto& times = *node.record.mutable_fault_times();
    while (!times.empty() &&
           (now - FromProto(times[0]) > kFaultWindow || times.size() >= kMostFaults))
      times.erase(times.begin());
    // One death of a node ends all its jobs at once.
    if (times.empty() || FromProto(*times.rbegin()) != now) *times.Add() = ToProto(now);
    if (times.size() >= kMostFaults && dispensable &&
        node.record.held() == Node::STATE_UNSPECIFIED) {
      *record.mutable_set_aside_time() = ToProto(now);
      SetAside(node,
               absl::StrCat("it was at fault ", kMostFaults, " times in ",
                            FormatSpan(now - FromProto(times[0]))),
               record, now);
    }
    store_.PutNode(node.record);
  }
}

void Cluster::SetAside(NodeState& node, const std::string& reason, v1::JobRecord& witness,
                       absl::Time now) {
  const std::string& name = node.record.node().name();
  node.record.set_held(Node::SET_ASIDE);
  node.record.set_held_reason(reason);
  Open(witness, now)
      .Note(v1::Event::NODE_SET_ASIDE,
            absl::StrCat(name, " is set aside: ", reason, ". ",
                         node.record.storage_unseen()
                             ? "It takes work again as soon as it can."
                             : absl::StrCat("`ballast undrain ", name, "` takes it back.")));
}

absl::Status Cluster::Drain(const v1::DrainNodeRequest& request, const std::string& user) {
  const auto node = nodes_.find(request.name());
  if (node == nodes_.end()) return NoSuchNode(request.name());
  v1::NodeRecord& record = node->second.record;
  TakeBack(record);
  record.set_held(Node::DRAINING);
  record.set_held_reason("drained by " + user);
  record.set_evicting(request.now());
  // This is how an operator says that a lost node is not expected back.
  if (node->second.session == 0) record.set_leaving(true);
  store_.PutNode(record);
  wants_schedule_ = true;
  return absl::OkStatus();
}

absl::Status Cluster::Undrain(const std::string& node) {
  const auto found = nodes_.find(node);
  if (found == nodes_.end()) return NoSuchNode(node);
  TakeBack(found->second.record);
  store_.PutNode(found->second.record);
  wants_schedule_ = true;
  return absl::OkStatus();
}

absl::Status Cluster::ForgetNode(const std::string& node) {
  if (!nodes_.contains(node)) return NoSuchNode(node);
  if (nodes_.at(node).session != 0) {
    return absl::FailedPreconditionError(
        absl::StrCat("The agent of ", node, " is connected. Stop it first."));
  }
  for (const auto& [id, record] : jobs_) {
    if (PartOn(record, node) == nullptr && !HoldsSnapshot(record, node)) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        id, " is still counted on ", node, ". Try again once the node has been silent for ",
        FormatSpan(options_.node_timeout), "."));
  }
  nodes_.erase(node);
  store_.DeleteNode(node);
  return absl::OkStatus();
}

v1::Orders Cluster::OrdersFor(const std::string& node) const {
  v1::Orders orders;
  if (nodes_.at(node).record.storage_unseen()) {
    orders.mutable_awaited_storage()->set_folder(options_.storage.folder);
    orders.mutable_awaited_storage()->set_id(options_.storage.id);
  }
  const auto locate = [&](v1::Peer& peer) {
    peer.set_address(nodes_.at(peer.node()).record.node().address());
    peer.set_port(nodes_.at(peer.node()).record.node().peer_port());
  };
  for (const auto& [id, record] : jobs_) {
    if (PartOn(record, node) == nullptr && !HoldsSnapshot(record, node)) continue;
    if (record.has_running()) (*orders.mutable_peer_secrets())[id] = record.running().peer_secret();
    std::optional<v1::Task> task = TaskOn(record, node, options_.storage);
    if (!task) {
      orders.add_keep_snapshots(id);
      continue;
    }
    std::ranges::for_each(*task->mutable_peers(), locate);
    std::ranges::for_each(*task->mutable_holders(), locate);
    if (task->has_copy_to()) locate(*task->mutable_copy_to());
    *orders.add_tasks() = *std::move(task);
  }
  for (const auto& [id, probing] : probes_) {
    if (probing.awaited_nodes.contains(node)) *orders.add_probes() = probing.probe;
  }
  if (const v1::ExportTask* task = ExportOn(node)) *orders.mutable_export_task() = *task;
  return orders;
}

std::map<std::string_view, std::vector<std::string_view>> Cluster::DevicesInUse() const {
  std::map<std::string_view, std::vector<std::string_view>> used;
  for (const auto& [id, record] : jobs_) {
    if (record.running().kind() != Running::ATTEMPT) continue;
    const v1::Attempt& attempt = *record.job().attempts().rbegin();
    for (const Running::Part& part : record.running().parts()) {
      std::vector<std::string_view>& devices = used[part.node()];
      for (int index = 0; index < part.ranks(); ++index)
        devices.emplace_back(attempt.ranks(part.first_rank() + index).device());
    }
  }
  return used;
}

std::vector<Node> Cluster::Nodes(int64_t skip, int64_t limit) const {
  auto used = DevicesInUse();
  std::vector<Node> nodes;
  for (const auto& [name, state] : nodes_ | std::views::drop(skip) | std::views::take(limit)) {
    Node& node = nodes.emplace_back(state.record.node());
    node.set_state(StateOf(state));
    node.set_state_reason(state.record.held_reason());
    const std::vector<std::string_view>& devices = used[name];
    node.set_used_cpu_slots(static_cast<int32_t>(std::ranges::count(devices, "cpu")));
    node.set_used_gpus(static_cast<int32_t>(devices.size()) - node.used_cpu_slots());
  }
  return nodes;
}

}  // namespace ballast
