#pragma once

#include <optional>

#include "absl/time/time.h"
#include "ballast/v1/keeper.pb.h"

namespace ballast {

// Tells when a command has hung (docs/recovery.md). It is given the time. A script may do
// anything between two steps, so it is far more patient than the trainer's Watchdog.
class ScriptWatchdog {
 public:
  explicit ScriptWatchdog(const v1::RecoverySpec& spec);

  // Rank 0's first comes when its command has started.
  void NoteLife(int rank, const v1::KeeperReport::Life& life);
  // If it has hung, for how long. Call it every Watchdog::kPeriod.
  std::optional<absl::Duration> Check(bool any_suspended, absl::Time now);

 private:
  bool InLongPhase() const;

  std::optional<absl::Duration> given_;
  // Rank 0's last.
  std::optional<v1::KeeperReport::Life> life_;
  absl::Duration longest_gap_;
  absl::Duration still_;
  absl::Duration suspended_;
  absl::Time checked_ = absl::InfiniteFuture();
};

}  // namespace ballast
