#include "server/scheduler/packing.h"

#include <algorithm>

namespace ballast {
namespace {

Share Take(Capacity& node, int ranks, bool on_gpus) {
  Share share{.node = node.node, .devices = std::vector<std::string>(ranks, "cpu")};
  if (on_gpus) {
    std::ranges::copy_n(node.free_gpus.begin(), ranks, share.devices.begin());
    node.free_gpus.erase(node.free_gpus.begin(), node.free_gpus.begin() + ranks);
  } else {
    node.free_cpu_slots -= ranks;
  }
  return share;
}

}  // namespace

std::vector<Share> Pack(int ranks, bool on_gpus, const Spread& preferred,
                        const std::string& avoided, std::span<Capacity> nodes) {
  std::vector<Share> shares;
  int room = 0;
  for (const auto& [name, count] : preferred) {
    const auto node = std::ranges::find(nodes, name, &Capacity::node);
    room = node != nodes.end() && node->free(on_gpus) >= count ? room + count : -ranks;
    if (room < 0) break;
  }
  if (room == ranks) {
    for (const auto& [name, count] : preferred) {
      shares.push_back(Take(*std::ranges::find(nodes, name, &Capacity::node), count, on_gpus));
    }
    return shares;
  }
  while (ranks > 0) {
    // Among those with room the least free, else the most.
    Capacity& best = *std::ranges::min_element(nodes, {}, [&](const Capacity& node) {
      const int free = node.free(on_gpus);
      if (free <= 0 || node.node == avoided) return std::pair(2, -free);
      return free >= ranks ? std::pair(0, free) : std::pair(1, -free);
    });
    const int count = std::min(ranks, best.free(on_gpus));
    shares.push_back(Take(best, count, on_gpus));
    ranks -= count;
  }
  return shares;
}

}  // namespace ballast
