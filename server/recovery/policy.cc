#include "server/recovery/policy.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/units.h"

namespace ballast {
namespace {

template <typename... Parts>
RecoveryDecision Become(v1::Job::State next, const Parts&... parts) {
  return {.next = next, .reason = absl::StrCat(parts...)};
}

}  // namespace

absl::Duration BackOff(int fruitless_restarts) {
  if (fruitless_restarts == 0) return absl::ZeroDuration();
  return absl::Seconds(std::min(60, 1 << std::min(fruitless_restarts - 1, 6)));
}

RecoveryDecision Decide(v1::Attempt::Cause cause, const JobHistory& history,
                        const v1::JobSpec& spec) {
  using v1::Attempt;
  using v1::Job;
  const std::string point = history.checkpoint_step
                                ? absl::StrCat("the checkpoint of step ", *history.checkpoint_step)
                                : "the beginning, as there is no checkpoint yet";
  switch (cause) {
    case Attempt::COMPLETED:
      return Become(Job::SUCCEEDED, "");
    case Attempt::CANCELLED:
      return Become(Job::CANCELLED, "A resume would start from ", point, ".");
    case Attempt::INVALID:
    case Attempt::DIVERGED:
      return Become(Job::FAILED, "A restart would meet the same fault, so there is none.");
    case Attempt::OUT_OF_MEMORY:
      return Become(Job::FAILED,
                    "Resume it with a smaller training.micro_batch_size, with "
                    "training.recompute_activations, or with more ranks or memory.");
    case Attempt::STORAGE:
      if (!history.restored) return Become(Job::FAILED, "Mend the storage, then resume it.");
      if (!history.checkpoint_step) {
        return Become(Job::FAILED,
                      "No undamaged checkpoint is left, and it will not start over in silence.");
      }
      break;
    default:
      break;
  }
  if (history.pause_wanted) return Become(Job::PAUSED, "A resume will start from ", point, ".");
  if (cause == Attempt::PREEMPTED) return Become(Job::QUEUED, "It will go on from ", point, ".");
  // Bounded by the number of checkpoints, so the limit does not apply.
  if (cause == Attempt::STORAGE) return Become(Job::RECOVERING, "Falling back to ", point, ".");

  const int limit = spec.recovery().max_restarts();
  if (history.fruitless_restarts >= limit) {
    return Become(Job::FAILED, "Giving up after ", Count(history.fruitless_restarts, "restart"),
                  " in a row that reached no new step (recovery.max_restarts is ", limit, ").");
  }
  const absl::Duration delay = BackOff(history.fruitless_restarts);
  RecoveryDecision restart =
      Become(Job::RECOVERING, "Restarting",
             delay > absl::ZeroDuration() ? " in " + FormatSpan(delay) : "", " from ", point, ".");
  restart.delay = delay;
  return restart;
}

}  // namespace ballast
