#include "worker/agent/watch/script_watchdog.h"

#include <algorithm>

#include "common/base/units.h"
#include "common/job/spec.h"
#include "worker/agent/watch/watchdog.h"

namespace ballast {
namespace {

constexpr absl::Duration kShortestLearned = absl::Minutes(10);
constexpr int kGapsOfPatience = 10;
constexpr absl::Duration kLongPhase = absl::Hours(1);

}  // namespace

ScriptWatchdog::ScriptWatchdog(const v1::RecoverySpec& spec) {
  if (const auto timeout = ParseSpan(spec.hang_timeout()); timeout.ok()) given_ = *timeout;
}

bool ScriptWatchdog::InLongPhase() const {
  return !life_ || life_->phase() == v1::Attempt::STARTING ||
         life_->phase() == v1::Attempt::SAVING || life_->phase() == v1::Attempt::EVALUATING;
}

void ScriptWatchdog::NoteLife(int rank, const v1::KeeperReport::Life& life) {
  // A script that is stuck may well go on printing.
  if (life_ && life_->stepping() && !life.spoke()) return;
  if (!InLongPhase()) longest_gap_ = std::max(longest_gap_, still_);
  still_ = absl::ZeroDuration();
  if (rank == 0) life_ = life;
}

std::optional<absl::Duration> ScriptWatchdog::Check(bool any_suspended, absl::Time now) {
  // Time in which we did not run ourselves counts against nobody.
  const absl::Duration passed =
      std::clamp(now - std::exchange(checked_, now), absl::ZeroDuration(), 2 * Watchdog::kPeriod);
  still_ += passed;
  suspended_ = any_suspended ? suspended_ + passed : absl::ZeroDuration();
  // Until the command runs, it is the storage that we wait for.
  absl::Duration timeout = life_ ? absl::InfiniteDuration() : kLongPhase;
  if (life_ && life_->stepping()) {
    timeout = std::clamp(kGapsOfPatience * longest_gap_, kShortestLearned, kLongestHangTimeout);
  }
  timeout = given_.value_or(timeout);
  if (InLongPhase() && suspended_ < timeout) timeout = std::max(timeout, kLongPhase);
  return still_ >= timeout ? std::optional(still_) : std::nullopt;
}

}  // namespace ballast
