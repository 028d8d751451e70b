#include "server/scheduler/scheduler.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "common/units.h"

namespace ballast {
namespace {

// `blocked` says whether an earlier job waits for this kind of device, and is updated.
Placement PlaceOne(const Demand& demand, bool on_gpus, std::vector<Capacity>& nodes,
                   bool& blocked) {
  const int ranks = demand.ranks;
  const auto total = [&](const Capacity& node) { return on_gpus ? node.gpus : node.cpu_slots; };
  const auto free = [&](const Capacity& node) {
    return on_gpus ? static_cast<int>(node.free_gpus.size()) : node.free_cpu_slots;
  };
  const auto waits = [](const auto&... parts) {
    return Placement{.node = "", .devices = {}, .reason = absl::StrCat(parts...)};
  };
  if (nodes.empty()) return waits("Waiting for an agent to connect.");
  const std::string wanted = Count(ranks, on_gpus ? "GPU" : "CPU slot");
  if (const int largest = total(*std::ranges::max_element(nodes, {}, total)); largest < ranks) {
    return waits("Waiting for a node with ", wanted, "; the largest has ", largest,
                 on_gpus ? "." : ". Lower resources.ranks, or start Ballast with --cpu-slots.");
  }
  if (blocked) return waits("Waiting behind an earlier job.");

  Capacity* best = nullptr;
  for (Capacity& node : nodes) {
    if (free(node) < ranks) continue;
    const bool preferred = node.node == demand.preferred_node;
    if (preferred || best == nullptr || free(node) < free(*best)) best = &node;
    if (preferred) break;
  }
  if (best == nullptr) {
    blocked = true;
    return waits("Waiting for ", wanted, " to be free.");
  }
  Placement placement{.node = best->node, .devices = {}, .reason = ""};
  if (on_gpus) {
    const auto taken = best->free_gpus.begin() + ranks;
    placement.devices.assign(best->free_gpus.begin(), taken);
    best->free_gpus.erase(best->free_gpus.begin(), taken);
  } else {
    placement.devices.assign(ranks, "cpu");
    best->free_cpu_slots -= ranks;
  }
  return placement;
}

}  // namespace

std::vector<Placement> Place(const std::vector<Demand>& queue, std::vector<Capacity> nodes) {
  const bool any_gpu =
      std::ranges::any_of(nodes, [](const Capacity& node) { return node.gpus > 0; });
  std::array<bool, 2> blocked = {false, false};
  std::vector<Placement> placements;
  for (const Demand& demand : queue) {
    const bool on_gpus = demand.device == "cuda" || (demand.device == "auto" && any_gpu);
    placements.push_back(PlaceOne(demand, on_gpus, nodes, blocked[on_gpus ? 1 : 0]));
  }
  return placements;
}

}  // namespace ballast
