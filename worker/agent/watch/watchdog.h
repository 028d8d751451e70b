#pragma once

#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "ballast/v1/spec.pb.h"
#include "common/ipc/rank_process.h"

namespace ballast {

// For starting and saving, where one slow file may hold up every rank.
inline constexpr absl::Duration kStorageDeadline = absl::Minutes(20);

// Tells when an attempt's ranks have hung: none has moved for too long, or one
// has not run at all. It is given the time, and reads nothing but the activities.
class Watchdog {
 public:
  // How often Check wants to be called.
  static constexpr absl::Duration kPeriod = absl::Milliseconds(250);

  explicit Watchdog(const v1::RecoverySpec& spec);

  void NoteStep(absl::Duration took) { longest_step_ = std::max(longest_step_, took); }
  // If they have hung, for how long. `ranks` must be the same each time.
  std::optional<absl::Duration> Check(const std::vector<const RankActivity*>& ranks,
                                      absl::Time now);
  // How long that rank's side thread had not run at the last Check.
  absl::Duration Silence(int rank) const { return watched_.at(rank).silent; }

 private:
  struct Watched {
    int64_t heartbeats = 0;
    int64_t moves = 0;
    absl::Duration silent;
  };

  absl::Duration StepDeadline() const;
  absl::Duration DeadlineIn(int32_t phase) const;

  std::optional<absl::Duration> given_;
  absl::Duration longest_step_;
  std::vector<Watched> watched_;
  absl::Duration still_;
  absl::Time checked_ = absl::InfiniteFuture();
};

}  // namespace ballast
