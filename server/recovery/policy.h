#pragma once

#include <optional>
#include <string>

#include "absl/time/time.h"
#include "ballast/v1/records.pb.h"

namespace ballast {

// What is known of a job when an attempt ends.
struct JobHistory {
  // Restarts since a step was last finished that no attempt had finished before.
  int fruitless_restarts = 0;
  // The newest checkpoint that is committed and not damaged.
  std::optional<int> checkpoint_step;
  // The attempt began from a checkpoint.
  bool restored = false;
  bool pause_wanted = false;
};

struct RecoveryDecision {
  // RECOVERING restarts the job, ahead of the queue; QUEUED costs no restart.
  v1::Job::State next = v1::Job::FAILED;
  absl::Duration delay = absl::ZeroDuration();
  std::string reason;
};

// Decides what to do about an attempt's end. Pure: equal inputs give an equal
// decision, and `reason` is shown to the operator word for word.
RecoveryDecision Decide(v1::Attempt::Cause cause, const JobHistory& history,
                        const v1::JobSpec& spec);

// Nothing before the first retry; then a second, doubling up to a minute.
absl::Duration BackOff(int fruitless_restarts);

}  // namespace ballast
