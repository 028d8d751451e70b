// Which devices a job gets. Pure.
#pragma once

#include <span>
#include <string>
#include <utility>
#include <vector>

namespace ballast {

// A node that can take jobs.
struct Capacity {
  std::string node;
  int cpu_slots = 0;
  int free_cpu_slots = 0;
  int gpus = 0;
  // As "cuda:N".
  std::vector<std::string> free_gpus;
  bool allows_commands = false;

  int total(bool on_gpus) const { return on_gpus ? gpus : cpu_slots; }
  int free(bool on_gpus) const {
    return on_gpus ? static_cast<int>(free_gpus.size()) : free_cpu_slots;
  }
};

// The ranks of a job that lie on one node.
struct Share {
  std::string node;
  std::vector<std::string> devices;
};

// Nodes, and how many ranks each has, in the order of the ranks.
using Spread = std::vector<std::pair<std::string, int>>;

// Takes `ranks` free devices, of which there must be enough. It spreads them as `preferred`
// if it can; else over as few nodes as possible, ending on the fullest that has room, with
// `avoided` as the last resort.
std::vector<Share> Pack(int ranks, bool on_gpus, const Spread& preferred,
                        const std::string& avoided, std::span<Capacity> nodes);

}  // namespace ballast
