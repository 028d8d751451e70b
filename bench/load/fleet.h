#pragma once

#include <atomic>
#include <thread>

#include "bench/load/test_server.h"

namespace ballast {

class SimulatedNode;

// Agents with eight GPUs each, on real streams and connections of their own. They prepare
// at once, and report a step a second for each attempt.
class Fleet {
 public:
  Fleet(const TestServer& server, int nodes);
  ~Fleet();

 private:
  std::vector<std::unique_ptr<SimulatedNode>> nodes_;
  std::atomic<bool> stopping_ = false;
  std::thread ticker_;
};

}  // namespace ballast
