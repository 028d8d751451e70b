#include "server/recovery/diagnosis.h"

#include <algorithm>

#include "absl/strings/strip.h"
#include "common/base/units.h"
#include "common/ipc/process.h"

namespace ballast {
namespace {

using v1::Attempt;

template <typename... Parts>
Diagnosis Because(Attempt::Cause cause, std::optional<int> culprit, const Parts&... parts) {
  return {.cause = cause, .culprit_rank = culprit, .detail = absl::StrCat(parts...)};
}

bool IsFirstCause(const v1::RankExit& exit) {
  if (exit.has_failure()) return !exit.failure().lost_peer();
  return !exit.killed_by_agent() && !exit.has_finished();
}

std::string_view Doing(Attempt::Phase phase) {
  switch (phase) {
    case Attempt::FORWARD:
      return "in the forward pass";
    case Attempt::BACKWARD:
      return "in the backward pass";
    case Attempt::UPDATING:
      return "in the update";
    case Attempt::EVALUATING:
      return "in an evaluation";
    case Attempt::SAVING:
      return "in a save";
    default:
      return "while starting";
  }
}

std::string After(int step) {
  return step == 0 ? " before step 1" : absl::StrCat(" after step ", step);
}

// Memory runs out in the step that is under way, unless the rank is between steps.
std::string Where(Attempt::Phase phase, int step) {
  if (phase == Attempt::FORWARD || phase == Attempt::BACKWARD)
    return absl::StrCat("in step ", step + 1);
  return absl::StrCat(Doing(phase), phase == Attempt::STARTING ? "" : After(step));
}

Diagnosis Blame(const v1::RankExit& exit, int step) {
  const int rank = exit.rank();
  if (exit.killed_for_memory() && !exit.has_failure()) {
    return Because(Attempt::OUT_OF_MEMORY, rank, "Rank ", rank, " was killed by the kernel ",
                   Where(exit.phase(), step),
                   ", because its node or control group ran out of memory.");
  }
  if (!exit.has_failure()) {
    return Because(Attempt::CRASH, rank, "Rank ", rank, " ",
                   DescribeExit(exit.exit_code(), exit.signal()), After(step), ".");
  }
  const Attempt::Cause cause = exit.failure().cause();
  const std::string_view message = absl::StripSuffix(exit.failure().message(), ".");
  if (cause == Attempt::OUT_OF_MEMORY) {
    return Because(cause, rank, "Rank ", rank, " ran out of memory ", Where(exit.phase(), step),
                   ": ", message, ".");
  }
  if (cause == Attempt::CRASH) {
    return Because(cause, rank, "Rank ", rank, " failed", After(step), ": ", message, ".");
  }
  // The fault is in the job or its files, whichever rank came upon it.
  return Because(cause, std::nullopt, exit.failure().message());
}

Diagnosis With(const v1::RankExit& exit, Diagnosis diagnosis) {
  diagnosis.exit = exit;
  return diagnosis;
}

Diagnosis BlameHang(const v1::Report::Ended& ended, int step) {
  const std::string span = FormatSpan(absl::Seconds(ended.hung_seconds()));
  const auto& exits = ended.exits();
  const v1::RankExit& quietest =
      *std::ranges::max_element(exits, {}, &v1::RankExit::silent_seconds);
  if (2 * quietest.silent_seconds() > ended.hung_seconds()) {
    return With(quietest, Because(Attempt::HANG, quietest.rank(), "Rank ", quietest.rank(),
                                  " stopped running ", Doing(quietest.phase()), After(step),
                                  ", and was silent for ", span, "."));
  }
  // The others wait in a collective that this one has not reached.
  const auto [last, first] = std::ranges::minmax_element(exits, {}, &v1::RankExit::collectives);
  const v1::RankExit* culprit =
      last->collectives() < first->collectives() || exits.size() == 1 ? &*last : nullptr;
  if (culprit == nullptr) {
    return With(*last, Because(Attempt::HANG, std::nullopt, "All ranks stood still for ", span, " ",
                               Doing(last->phase()), After(step),
                               ". None lags behind, so a device or the network may be stuck."));
  }
  return With(*culprit,
              Because(Attempt::HANG, culprit->rank(), "Rank ", culprit->rank(), " stood still for ",
                      span, " ", Doing(culprit->phase()), After(step),
                      ", and did not arrive at collective ", culprit->collectives() + 1, "."));
}

}  // namespace

Diagnosis Diagnose(const v1::Report::Ended& ended, v1::Task::Order order, int step) {
  const auto& exits = ended.exits();
  // If a part never started, the others waited for it in vain and did nothing.
  const bool clean =
      ended.never_started() || std::ranges::all_of(exits, &v1::RankExit::has_finished);
  if (clean && !ended.never_started() && !exits.empty() && exits[0].finished()) {
    return Because(Attempt::COMPLETED, std::nullopt, "It ran to the end, at step ", step, ".");
  }
  if (order == v1::Task::KILL) {
    return Because(Attempt::CANCELLED, std::nullopt, "It was cancelled at step ", step, ".");
  }
  if (clean && order == v1::Task::STOP) {
    return Because(Attempt::PAUSED, std::nullopt, "It was paused at step ", step, ".");
  }
  if (clean) {
    return Because(Attempt::PREEMPTED, std::nullopt, "A node shut down, and it stopped at step ",
                   step, " with nothing lost.");
  }
  if (const auto first = std::ranges::find_if(exits, IsFirstCause); first != exits.end()) {
    return With(*first, Blame(*first, step));
  }
  if (ended.hung_seconds() > 0) return BlameHang(ended, step);
  if (const auto cut_off = std::ranges::find_if(exits, &v1::RankExit::has_failure);
      cut_off != exits.end()) {
    return With(*cut_off, Because(Attempt::CRASH, std::nullopt, "Rank ", cut_off->rank(),
                                  " lost touch with the others", After(step), ": ",
                                  cut_off->failure().message()));
  }
  return Because(Attempt::NODE_LOST, std::nullopt, "Its agent had to end it after step ", step,
                 ", before it could save.");
}

}  // namespace ballast
