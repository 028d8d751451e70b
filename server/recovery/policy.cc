#include "server/recovery/policy.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_format.h"
#include "common/base/units.h"
#include "common/job/abilities.h"
#include "common/job/spec.h"
#include "server/recovery/memory_fallback.h"

namespace ballast {
namespace {

using v1::Attempt;
using v1::Job;

template <typename... Parts>
RecoveryDecision Become(Job::State next, const Parts&... parts) {
  return {.next = next, .reason = absl::StrCat(parts...)};
}

std::string RestorePoint(const JobHistory& history, const v1::JobSpec& spec) {
  if (history.snapshot_step) return absl::StrCat("the snapshot of step ", *history.snapshot_step);
  if (history.checkpoint_steps.empty()) {
    return !AbilitiesOf(spec).resumes ? "whatever the command has saved for itself"
                                      : "the beginning, as there is no checkpoint yet";
  }
  return absl::StrCat("the checkpoint of step ", history.checkpoint_steps.back());
}

std::string LostWithNode(const JobHistory& history) {
  const int saved = history.checkpoint_steps.empty() ? 0 : history.checkpoint_steps.back();
  if (!history.lost_a_node || history.snapshot_step || history.step <= saved) return "";
  return absl::StrCat(": no snapshot outlasted the loss, which costs ",
                      Count(history.step - saved, "step"));
}

// `how` follows "Restarting".
RecoveryDecision Restart(const JobHistory& history, const v1::JobSpec& spec, std::string_view how) {
  const int limit = spec.recovery().max_restarts();
  if (history.fruitless_restarts >= limit) {
    return Become(Job::FAILED, "Giving up after ", Count(history.fruitless_restarts, "restart"),
                  !AbilitiesOf(spec).reports_steps && history.step == 0
                      ? ""
                      : " in a row that reached no new step",
                  " (recovery.max_restarts is ", limit, ").");
  }
  const absl::Duration delay = BackOff(history.fruitless_restarts);
  RecoveryDecision restart =
      Become(Job::RECOVERING, "Restarting",
             delay > absl::ZeroDuration() ? " in " + FormatSpan(delay) : "", " ", how, ".");
  restart.delay = delay;
  return restart;
}

// `changes` is for people.
RecoveryDecision FallBack(const JobHistory& history, const v1::JobSpec& spec,
                          const v1::Layout& layout, std::string_view changes) {
  const int said = history.started.batch_size();
  const int batch = said > 0 ? said : spec.training().batch_size();
  RecoveryDecision decision =
      Become(Job::RECOVERING, "Restarting from ", RestorePoint(history, spec), " with ", changes,
             batch > 0 ? absl::StrCat("; the batch is still ", batch) : "", ".");
  decision.layout = layout;
  return decision;
}

RecoveryDecision AfterScriptRanOut(const JobHistory& history, const v1::JobSpec& spec) {
  int before = history.started.micro_batch_size();
  if (before == 0) {
    // Fragmentation or a neighbour may have been the cause.
    return Restart(history, spec,
                   absl::StrCat("from ", RestorePoint(history, spec),
                                "; it has reported no micro-batch to shrink"));
  }
  // These restarts are free, so they must end even if the script does not obey.
  if (history.layout.micro_batch_size() > 0) {
    before = std::min(before, history.layout.micro_batch_size());
  }
  if (before == 1) {
    return Become(Job::FAILED,
                  "Its micro-batch is 1 already. Resume it with more ranks or memory.");
  }
  const int after = before - (before / 2);
  v1::Layout layout = history.layout;
  layout.set_micro_batch_size(after);
  return FallBack(history, spec, layout, absl::StrCat("micro-batch ", before, " -> ", after));
}

RecoveryDecision AfterOutOfMemory(const v1::RankExit& exit, const JobHistory& history,
                                  const v1::JobSpec& spec) {
  // The kernel counts the slots, which the allocators' limits do not.
  if (exit.killed_for_memory() && history.snapshots) {
    v1::Layout layout = history.layout;
    layout.set_snapshots_off(true);
    return FallBack(history, spec, layout, "snapshots off");
  }
  if (!AbilitiesOf(spec).estimates_memory) return AfterScriptRanOut(history, spec);
  if (!history.sizing.has_present()) {
    // It held next to nothing, so unless its own limit refused it, the need was another process's
    // and may have passed.
    if (exit.killed_for_memory() || MemoryLimitBytes(spec) == 0)
      return Restart(history, spec, "from " + RestorePoint(history, spec));
    return Become(Job::FAILED, "It had not even begun to load the model. Give it more memory.");
  }
  const MemoryFallback fallback = NextFallback(exit, history.sizing);
  if (!fallback.layout && fallback.crowded &&
      history.sizing.present().bytes() <= history.sizing.budget_bytes()) {
    return Restart(history, spec,
                   absl::StrCat("from ", RestorePoint(history, spec),
                                "; another process holds the GPU's memory that it needs"));
  }
  if (!fallback.layout) return Become(Job::FAILED, fallback.reason);
  RecoveryDecision decision = FallBack(history, spec, *fallback.layout, fallback.reason);
  if (fallback.crowded) {
    decision.reason +=
        " Another process holds part of the GPU's memory, and the job goes back once that is free.";
  }
  return decision;
}

// Nothing says whose fault the kernel's kill was. But if it was another process's, room will come
// back.
RecoveryDecision WithWayBack(RecoveryDecision decision, const Diagnosis& diagnosis,
                             const JobHistory& history) {
  if (!decision.layout || diagnosis.exit.host_room_bytes() == 0) return decision;
  const v1::Layout::Crowded& earlier = history.layout.crowded();
  v1::Layout::Crowded& crowded = *decision.layout->mutable_crowded();
  *crowded.mutable_before() = earlier.has_before() ? earlier.before() : history.layout;
  crowded.set_node(diagnosis.node);
  crowded.set_room_bytes(std::max(diagnosis.exit.host_room_bytes(),
                                  earlier.node() == diagnosis.node ? earlier.room_bytes() : 0));
  decision.reason += " It goes back if other processes free enough of the node's memory.";
  return decision;
}

// A script that ran for long may have got further, by saves that we do not see.
bool RepeatsItsError(const Diagnosis& diagnosis, const JobHistory& history) {
  const v1::RankFailure& failure = diagnosis.exit.failure();
  return diagnosis.cause == Attempt::CRASH && history.fruitless_restarts > 0 &&
         history.attempt_took < absl::Minutes(2) && !failure.lost_peer() &&
         !failure.traceback().empty() && failure.traceback() == history.attempt_before.last_lines();
}

RecoveryDecision AfterDivergence(const v1::RankFailure& failure, const JobHistory& history,
                                 const v1::JobSpec& spec) {
  if (!failure.has_batch() || spec.recovery().on_divergence() != "rollback") {
    return Become(Job::FAILED, "A restart would meet the same fault, so there is none.",
                  failure.has_batch() && AbilitiesOf(spec).rolls_back
                      ? " No weight was changed. Resume it with a lower optimizer.learning_rate, "
                        "or with recovery.on_divergence set to skip or rollback."
                      : "");
  }
  if (history.rollbacks >= kMostRollbacks) {
    return Become(Job::FAILED, "Giving up after ", kMostRollbacks, " rollbacks.");
  }
  const std::vector<int>& steps = history.checkpoint_steps;
  int target = steps.empty() ? 0 : steps.front();
  for (const int step : steps) {
    if (step <= history.step + 1 - spec.recovery().rollback_steps()) target = step;
  }
  JobHistory rolled_back;
  if (target > 0) rolled_back.checkpoint_steps = {target};
  RecoveryDecision decision = Restart(
      history, spec,
      absl::StrCat("from ", RestorePoint(rolled_back, spec), ", and leaving that batch out"));
  if (decision.next == Job::RECOVERING) decision.rollback_step = target;
  return decision;
}

RecoveryDecision Choose(const Diagnosis& diagnosis, const JobHistory& history,
                        const v1::JobSpec& spec) {
  switch (diagnosis.cause) {
    case Attempt::COMPLETED:
      return Become(Job::SUCCEEDED, "");
    case Attempt::CANCELLED:
      return Become(Job::CANCELLED, "");
    case Attempt::PAUSED:
      return Become(Job::PAUSED, "");
    case Attempt::PREEMPTED:
    case Attempt::RESIZED:
    case Attempt::REACHED_STEP:
      return Become(Job::QUEUED, "It will go on from ", RestorePoint(history, spec), ".");
    case Attempt::INVALID:
      return Become(Job::FAILED, "A restart would meet the same fault, so there is none.");
    case Attempt::DIVERGED:
      return AfterDivergence(diagnosis.exit.failure(), history, spec);
    case Attempt::OUT_OF_MEMORY:
      return WithWayBack(AfterOutOfMemory(diagnosis.exit, history, spec), diagnosis, history);
    case Attempt::STORAGE:
      if (diagnosis.node_set_aside)
        return Become(Job::QUEUED, "It will go on once that node sees it, or on another.");
      if (diagnosis.exit.failure().storage_away()) {
        return Become(Job::RECOVERING, "It waits until that can be read, and will go on from ",
                      RestorePoint(history, spec), ".");
      }
      if (!diagnosis.exit.failure().checkpoint_damaged()) {
        return Become(Job::FAILED, "Mend the storage, then resume it.");
      }
      if (history.checkpoint_steps.empty()) {
        return Become(Job::FAILED,
                      "No undamaged checkpoint is left, and it will not start over in silence.");
      }
      // Bounded by the number of checkpoints, so the limit does not apply.
      return Become(Job::RECOVERING, "Falling back to ", RestorePoint(history, spec), ".");
    default:
      if (history.pause_wanted) return Become(Job::PAUSED, "");
      if (RepeatsItsError(diagnosis, history)) {
        return Become(Job::FAILED,
                      "That is the same error twice in a row, so there is no other restart. Mend "
                      "it, then resume the job.");
      }
      return Restart(history, spec, "from " + RestorePoint(history, spec) + LostWithNode(history));
  }
}

}  // namespace

absl::Duration BackOff(int fruitless_restarts) {
  if (fruitless_restarts == 0) return absl::ZeroDuration();
  return absl::Seconds(std::min(60, 1 << std::min(fruitless_restarts - 1, 6)));
}

absl::Duration StorageBackOff(int waits) {
  return absl::Seconds(std::min(600, 1 << std::clamp(waits - 1, 0, 10)));
}

RecoveryDecision Decide(const Diagnosis& diagnosis, const JobHistory& history,
                        const v1::JobSpec& spec) {
  RecoveryDecision decision = Choose(diagnosis, history, spec);
  const bool goes_on = decision.next == Job::RECOVERING || decision.next == Job::QUEUED;
  // A fallback or a rollback still holds, for the resume.
  if (history.pause_wanted && goes_on) {
    decision.next = Job::PAUSED;
    decision.reason = "It was to pause, so it does.";
  }
  return decision;
}

std::optional<std::string> FindRestartLoop(const Job& job, absl::Time now) {
  constexpr int kFaults = 5;
  int faults = 0;
  for (const Attempt& attempt : job.attempts() | std::views::reverse) {
    if (now - FromProto(attempt.end_time()) > kRestartLoopWindow) break;
    const Attempt::Cause cause = attempt.cause();
    if (cause != Attempt::CRASH && cause != Attempt::HANG && cause != Attempt::NODE_LOST) continue;
    if (++faults < kFaults) continue;
    const std::string start = absl::StrCat("The job keeps failing: ", faults, " faults in ",
                                           FormatSpan(now - FromProto(attempt.end_time())));
    if (!HasSteps(job)) return start + ".";
    return absl::StrFormat("%s, while it went from step %d to step %d. Its goodput is %.0f%%.",
                           start, attempt.end_step(), job.step(), 100 * job.goodput());
  }
  return std::nullopt;
}

}  // namespace ballast
