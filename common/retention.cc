#include "common/retention.h"

#include <algorithm>
#include <ranges>

namespace ballast {

std::vector<std::string> Expired(const std::vector<v1::Checkpoint>& checkpoints,
                                 const v1::CheckpointSpec& spec) {
  std::vector<const v1::Checkpoint*> best;
  for (const v1::Checkpoint& checkpoint : checkpoints) {
    if (checkpoint.state() == v1::Checkpoint::COMMITTED && checkpoint.has_validation_loss()) {
      best.push_back(&checkpoint);
    }
  }
  std::ranges::stable_sort(best, {}, &v1::Checkpoint::validation_loss);
  best.resize(std::min<size_t>(best.size(), spec.keep_best()));

  std::vector<std::string> expired;
  int newer_good = 0;
  int newer_damaged = 0;
  for (const v1::Checkpoint& checkpoint : checkpoints | std::views::reverse) {
    int& newer = checkpoint.state() == v1::Checkpoint::COMMITTED ? newer_good : newer_damaged;
    if (newer++ >= spec.keep() && std::ranges::find(best, &checkpoint) == best.end()) {
      expired.push_back(checkpoint.path());
    }
  }
  return expired;
}

}  // namespace ballast
