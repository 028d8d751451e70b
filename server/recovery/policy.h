#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "server/recovery/diagnosis.h"

namespace ballast {

// However far a job gets between them, it rolls back at most this often.
inline constexpr int kMostRollbacks = 100;

// What is known of a job when an attempt ends.
struct JobHistory {
  // The last step that was finished.
  int step = 0;
  // Restarts since a step was last finished that no attempt had finished before.
  int fruitless_restarts = 0;
  int rollbacks = 0;
  // Of the checkpoints that are committed and not damaged, oldest first.
  std::vector<int> checkpoint_steps = {};
  // Of the snapshot that the attempt's nodes hold.
  std::optional<int> snapshot_step = {};
  bool lost_a_node = false;
  bool pause_wanted = false;
  // Whether the attempt had taken memory for snapshots.
  bool snapshots = false;
  // Empty if the attempt ended before it had chosen a layout.
  v1::Sizing sizing = {};
  // For a command: what its script said as it began to train, if anything, and what it was given.
  v1::RankReport::Started started = {};
  v1::Layout layout = {};
  absl::Duration attempt_took = absl::ZeroDuration();
  // Empty for the first.
  v1::Attempt attempt_before = {};
};

struct RecoveryDecision {
  // RECOVERING restarts the job, ahead of the queue; QUEUED costs no restart.
  v1::Job::State next = v1::Job::FAILED;
  absl::Duration delay = absl::ZeroDuration();
  std::string reason;
  // A memory fallback. It does not count towards recovery.max_restarts.
  std::optional<v1::Layout> layout = {};
  // Abandon everything after this step, and leave out the batch that diverged.
  std::optional<int> rollback_step = {};
};

// Decides what to do about an attempt's end. Pure: equal inputs give an equal
// decision, and `reason` is shown to the operator word for word.
RecoveryDecision Decide(const Diagnosis& diagnosis, const JobHistory& history,
                        const v1::JobSpec& spec);

// A warning if the job, whose last attempt has just ended, keeps failing although each
// restart gets further, which recovery.max_restarts never notices. Pure.
inline constexpr absl::Duration kRestartLoopWindow = absl::Hours(1);
std::optional<std::string> FindRestartLoop(const v1::Job& job, absl::Time now);

// Nothing before the first retry; then a second, doubling up to a minute.
absl::Duration BackOff(int fruitless_restarts);
// A second, doubling up to ten minutes: these retries have no limit, and each leaves a record.
absl::Duration StorageBackOff(int waits);

}  // namespace ballast
