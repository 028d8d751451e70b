#pragma once

#include <optional>
#include <string>
#include <vector>

namespace ballast {

// Finds a rank that keeps the others waiting, step after step. Pure.
class Stragglers {
 public:
  // One rank's share of a step.
  struct Load {
    // Less the time that it waited for other ranks.
    double busy_seconds = 0;
    double tokens = 0;
  };

  // By rank. Returns a message for the operator when there is one.
  std::optional<std::string> Note(const std::vector<Load>& step);

 private:
  std::optional<int> SlowRank(double& factor) const;

  std::vector<Load> window_;
  int window_steps_ = 0;
  double window_seconds_ = 0;
  std::optional<int> suspect_;
  double quiet_seconds_left_ = 0;
};

}  // namespace ballast
