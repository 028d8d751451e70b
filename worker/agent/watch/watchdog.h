#pragma once

#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "ballast/v1/records.pb.h"

namespace ballast {

// For starting and saving, where one slow file may hold up every rank.
inline constexpr absl::Duration kStorageDeadline = absl::Minutes(20);

// The least that an attempt may stand still for (docs/recovery.md).
struct HangTimeouts {
  // In a step, unless recovery.hang_timeout is set.
  absl::Duration learned;
  // Likewise, while it is not known to report steps.
  absl::Duration unknown;
  absl::Duration evaluating;
  // While starting or saving.
  absl::Duration storage;
};
inline constexpr HangTimeouts kTrainerTimeouts = {.learned = absl::Seconds(30),
                                                  .unknown = kStorageDeadline,
                                                  .evaluating = absl::Minutes(2),
                                                  .storage = kStorageDeadline};
// A script may do anything between two steps.
inline constexpr HangTimeouts kCommandTimeouts = {.learned = absl::Minutes(10),
                                                  .unknown = absl::InfiniteDuration(),
                                                  .evaluating = absl::Hours(1),
                                                  .storage = absl::Hours(1)};

// What is seen of a rank. Only changes of the counts matter.
struct SignsOfLife {
  // Rises for as long as it runs at all.
  int64_t heartbeats = 0;
  // Rises as it gets on with its work.
  int64_t moves = 0;
  v1::Attempt::Phase phase = v1::Attempt::PHASE_UNSPECIFIED;
};

// Tells when an attempt's ranks have hung: none has moved for too long, or one has not run at all.
// It is given the time.
class Watchdog {
 public:
  // How often Check wants to be called.
  static constexpr absl::Duration kPeriod = absl::Milliseconds(250);

  Watchdog(const v1::RecoverySpec& spec, const HangTimeouts& timeouts);

  // While reports are expected, the timeout is learned from the steps and the gaps between moves.
  void ExpectReports(bool expected) { expects_reports_ = expected; }
  void NoteStep(absl::Duration took) { longest_ = std::max(longest_, took); }
  // If they have hung, for how long.
  std::optional<absl::Duration> Check(const std::vector<SignsOfLife>& ranks, absl::Time now);
  // How long that rank had not run at the last Check.
  absl::Duration Silence(size_t rank) const {
    return rank < watched_.size() ? watched_[rank].silent : absl::ZeroDuration();
  }

 private:
  struct Watched {
    SignsOfLife signs;
    absl::Duration silent;
  };

  HangTimeouts timeouts_;
  std::optional<absl::Duration> given_;
  bool expects_reports_ = false;
  absl::Duration longest_;
  std::vector<Watched> watched_;
  absl::Duration still_;
  // What the phases at the last Check allow; 0 within a step.
  absl::Duration phase_timeout_;
  absl::Time checked_ = absl::InfiniteFuture();
};

}  // namespace ballast
