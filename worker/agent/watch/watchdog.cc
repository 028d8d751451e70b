#include "worker/agent/watch/watchdog.h"

#include <algorithm>

#include "ballast/v1/records.pb.h"
#include "common/base/units.h"
#include "common/job/spec.h"

namespace ballast {
namespace {

constexpr absl::Duration kShortestLearned = absl::Seconds(30);
constexpr int kStepsOfPatience = 10;
constexpr absl::Duration kEvaluationDeadline = absl::Minutes(2);

}  // namespace

Watchdog::Watchdog(const v1::RecoverySpec& spec) {
  if (const auto timeout = ParseSpan(spec.hang_timeout()); timeout.ok()) given_ = *timeout;
}

absl::Duration Watchdog::StepDeadline() const {
  return given_.value_or(
      std::clamp(kStepsOfPatience * longest_step_, kShortestLearned, kLongestHangTimeout));
}

absl::Duration Watchdog::DeadlineIn(int32_t phase) const {
  using v1::Attempt;
  if (phase == Attempt::EVALUATING) return std::max(StepDeadline(), kEvaluationDeadline);
  const bool stepping =
      phase == Attempt::FORWARD || phase == Attempt::BACKWARD || phase == Attempt::UPDATING;
  // Until a step has ended there is nothing to have learned from.
  const bool known = given_ || longest_step_ > absl::ZeroDuration();
  return stepping && known ? StepDeadline() : std::max(StepDeadline(), kStorageDeadline);
}

std::optional<absl::Duration> Watchdog::Check(const std::vector<const RankActivity*>& ranks,
                                              absl::Time now) {
  // Time in which we did not run ourselves, as on a suspended machine, counts against nobody.
  const absl::Duration passed =
      std::clamp(now - std::exchange(checked_, now), absl::ZeroDuration(), 2 * kPeriod);
  watched_.resize(ranks.size());
  still_ += passed;
  absl::Duration deadline;
  absl::Duration longest_silence;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    Watched& before = watched_[rank];
    const Watched seen{
        .heartbeats = ranks[rank]->heartbeats, .moves = ranks[rank]->moves, .silent = {}};
    if (seen.moves != before.moves) still_ = absl::ZeroDuration();
    const absl::Duration silent =
        seen.heartbeats == before.heartbeats ? before.silent + passed : absl::ZeroDuration();
    before = seen;
    before.silent = silent;
    longest_silence = std::max(longest_silence, silent);
    deadline = std::max(deadline, DeadlineIn(ranks[rank]->phase));
  }
  if (longest_silence >= StepDeadline()) return longest_silence;
  return still_ >= deadline ? std::optional(still_) : std::nullopt;
}

}  // namespace ballast
