#include "common/checkpoint/retention.h"

#include <algorithm>
#include <ranges>

namespace ballast {

std::vector<std::string> Best(const std::vector<v1::Checkpoint>& checkpoints, int count) {
  std::vector<const v1::Checkpoint*> evaluated;
  for (const v1::Checkpoint& checkpoint : checkpoints) {
    if (checkpoint.state() == v1::Checkpoint::COMMITTED && checkpoint.has_validation_loss()) {
      evaluated.push_back(&checkpoint);
    }
  }
  std::ranges::stable_sort(evaluated, {}, &v1::Checkpoint::validation_loss);
  std::vector<std::string> best;
  for (const v1::Checkpoint* each : evaluated | std::views::take(count))
    best.push_back(each->path());
  return best;
}

std::vector<std::string> Expired(const std::vector<v1::Checkpoint>& checkpoints,
                                 const v1::CheckpointSpec& spec) {
  const std::vector<std::string> best = Best(checkpoints, spec.keep_best());
  std::vector<std::string> expired;
  int newer_good = 0;
  int newer_damaged = 0;
  for (const v1::Checkpoint& checkpoint : checkpoints | std::views::reverse) {
    int& newer = checkpoint.state() == v1::Checkpoint::COMMITTED ? newer_good : newer_damaged;
    if (newer++ >= spec.keep() && !checkpoint.pinned() &&
        std::ranges::count(best, checkpoint.path()) == 0) {
      expired.push_back(checkpoint.path());
    }
  }
  return expired;
}

}  // namespace ballast
