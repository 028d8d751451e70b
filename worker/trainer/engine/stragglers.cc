#include "worker/trainer/engine/stragglers.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"

namespace ballast {
namespace {

// A rank must be this much slower than the median of the rest, in two windows in a row.
constexpr double kSlowFactor = 1.5;
constexpr int kWindowSteps = 10;
constexpr double kWindowSeconds = 3;
constexpr double kQuietSeconds = 3600;

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace

std::optional<std::string> Stragglers::Note(const std::vector<Load>& step) {
  window_.resize(step.size());
  for (size_t rank = 0; rank < step.size(); ++rank) {
    window_[rank].busy_seconds += step[rank].busy_seconds;
    window_[rank].tokens += step[rank].tokens;
  }
  const double seconds = std::ranges::max(step, {}, &Load::busy_seconds).busy_seconds;
  window_seconds_ += seconds;
  quiet_seconds_left_ -= seconds;
  if (++window_steps_ < kWindowSteps || window_seconds_ < kWindowSeconds) return std::nullopt;

  double factor = 0;
  const std::optional<int> slow = SlowRank(factor);
  window_.clear();
  window_steps_ = 0;
  window_seconds_ = 0;
  if (std::exchange(suspect_, slow) != slow || !slow || quiet_seconds_left_ > 0)
    return std::nullopt;
  quiet_seconds_left_ = kQuietSeconds;
  return absl::StrFormat(
      "Rank %d keeps the others waiting: it takes %.1f times as long as they do for the same "
      "work. Look for a throttled device, or another load on its node.",
      *slow, factor);
}

std::optional<int> Stragglers::SlowRank(double& factor) const {
  const auto slowest = std::ranges::max_element(window_, {}, &Load::busy_seconds);
  std::vector<double> times;
  std::vector<double> times_per_token;
  for (const Load& other : window_) {
    if (&other == &*slowest || other.tokens == 0) continue;
    times.push_back(other.busy_seconds);
    times_per_token.push_back(other.busy_seconds / other.tokens);
  }
  if (times.empty() || slowest->tokens == 0) return std::nullopt;
  // More rows make a rank slower through no fault of its own, and fewer make it dearer per token.
  factor = std::min(slowest->busy_seconds / Median(times),
                    slowest->busy_seconds / slowest->tokens / Median(times_per_token));
  if (factor < kSlowFactor) return std::nullopt;
  return static_cast<int>(slowest - window_.begin());
}

}  // namespace ballast
