// Decides which waiting jobs start where. Pure.
#pragma once

#include <string>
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
};

struct Demand {
  int ranks = 0;
  // auto, cpu or cuda.
  std::string device;
  // Taken if it has room, because it holds the job's snapshot.
  std::string preferred_node = {};
};

struct Placement {
  // Empty if the job must wait; `reason` then says for what.
  std::string node;
  // By rank.
  std::vector<std::string> devices;
  std::string reason;
};

// One placement for each job of `queue`, in order. A job starts only when all its
// ranks fit on one node, and takes the fullest that has room. It does not pass an
// earlier job that waits for the same kind of device, unless no node could ever
// hold that one.
std::vector<Placement> Place(const std::vector<Demand>& queue, std::vector<Capacity> nodes);

}  // namespace ballast
