// Cluster: asks nodes whether they see a submitter's files.
#include <algorithm>

#include "server/cluster/cluster.h"

namespace ballast {
namespace {

constexpr size_t kMostAsked = 16;

std::set<std::string> PathsOf(const v1::Probe& probe) {
  std::set<std::string> paths;
  for (const v1::Input& input : probe.inputs()) paths.insert(input.path());
  return paths;
}

}  // namespace

void Cluster::BeginProbe(v1::Probe probe) {
  const std::string id = probe.id();
  Probing& probing = probes_[id] = {.probe = std::move(probe)};
  bool may_lack = nodes_.empty();
  // Those that do not see the storage are the likeliest not to see these.
  for (const bool remote : {true, false}) {
    for (const auto& [name, node] : nodes_) {
      if (IsRemote(name) != remote || StateOf(node) == v1::Node::LEFT) continue;
      const bool answers = node.session != 0 && !node.record.outdated();
      if (answers && probing.awaited_nodes.size() < kMostAsked) {
        probing.awaited_nodes.insert(name);
        effects_.nodes_with_new_orders.insert(name);
      }
      may_lack = may_lack || (remote && !answers);
    }
  }
  if (probing.awaited_nodes.empty()) {
    may_lack = may_lack ||
               std::ranges::any_of(nodes_, [&](const auto& each) { return IsRemote(each.first); });
  }
  if (may_lack) {
    probing.awaited_nodes.clear();
    probing.unseen = PathsOf(probing.probe);
  }
}

void Cluster::TakeAnswer(const std::string& node, const v1::Probe& answer) {
  const auto found = probes_.find(answer.id());
  if (found == probes_.end() || found->second.awaited_nodes.erase(node) == 0) return;
  std::optional<std::set<std::string>>& unseen = found->second.unseen;
  (unseen ? *unseen : unseen.emplace()).merge(PathsOf(answer));
}

bool Cluster::IsAnswered(const std::string& probe) const {
  return probes_.at(probe).awaited_nodes.empty();
}

std::optional<std::set<std::string>> Cluster::EndProbe(const std::string& probe) {
  const auto entry = probes_.extract(probe);
  if (entry.empty()) return std::nullopt;
  const Probing& probing = entry.mapped();
  return probing.awaited_nodes.empty() ? probing.unseen : PathsOf(probing.probe);
}

}  // namespace ballast
