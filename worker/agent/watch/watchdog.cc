#include "worker/agent/watch/watchdog.h"

#include <algorithm>

#include "common/base/units.h"
#include "common/job/spec.h"

namespace ballast {

Watchdog::Watchdog(const v1::RecoverySpec& spec, const HangTimeouts& timeouts)
    : timeouts_(timeouts) {
  if (const auto timeout = ParseSpan(spec.hang_timeout()); timeout.ok()) given_ = *timeout;
}

std::optional<absl::Duration> Watchdog::Check(const std::vector<SignsOfLife>& ranks,
                                              absl::Time now) {
  constexpr int kStepsOfPatience = 10;
  // Time in which we did not run ourselves, as on a suspended machine, counts against nobody.
  const absl::Duration passed =
      std::clamp(now - std::exchange(checked_, now), absl::ZeroDuration(), 2 * kPeriod);
  watched_.resize(ranks.size());
  const bool was_in_step = std::exchange(phase_timeout_, {}) == absl::ZeroDuration();
  bool moved = false;
  absl::Duration silence;
  for (size_t rank = 0; const SignsOfLife& signs : ranks) {
    auto& [before, silent] = watched_[rank++];
    moved = moved || signs.moves != before.moves;
    silent = signs.heartbeats == before.heartbeats ? silent + passed : absl::ZeroDuration();
    silence = std::max(silence, silent);
    before = signs;
    if (signs.phase == v1::Attempt::EVALUATING) {
      phase_timeout_ = std::max(phase_timeout_, timeouts_.evaluating);
    } else if (signs.phase == v1::Attempt::STARTING || signs.phase == v1::Attempt::SAVING) {
      phase_timeout_ = std::max(phase_timeout_, timeouts_.storage);
    }
  }
  still_ += passed;
  if (moved && was_in_step) NoteStep(still_);
  if (moved) still_ = absl::ZeroDuration();

  const absl::Duration in_step = given_.value_or(
      std::clamp(kStepsOfPatience * longest_, timeouts_.learned, kLongestHangTimeout));
  const absl::Duration timeout =
      std::max({in_step, phase_timeout_, given_ || expects_reports_ ? in_step : timeouts_.unknown});
  // No phase excuses a rank that does not run at all.
  if (timeout != absl::InfiniteDuration() && silence >= in_step) return silence;
  return still_ >= timeout ? std::optional(still_) : std::nullopt;
}

}  // namespace ballast
