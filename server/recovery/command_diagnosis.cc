#include "server/recovery/command_diagnosis.h"

#include <algorithm>

#include "absl/strings/strip.h"
#include "common/base/units.h"
#include "common/ipc/process.h"

namespace ballast {
namespace {

using v1::Attempt;
using v1::RankExit;

template <typename... Parts>
Diagnosis Because(Attempt::Cause cause, const Parts&... parts) {
  return {.cause = cause, .culprit_rank = {}, .detail = absl::StrCat(parts...)};
}

template <typename... Parts>
Diagnosis Blame(const RankExit& exit, Attempt::Cause cause, const Parts&... parts) {
  return {.cause = cause,
          .culprit_rank = exit.rank(),
          .detail = absl::StrCat("Rank ", exit.rank(), " ", parts..., "."),
          .exit = exit};
}

bool IsFirstCause(const RankExit& exit) {
  if (exit.has_failure()) return !exit.failure().lost_peer();
  return !exit.killed_by_agent() && !exit.has_finished() && !exit.signalled();
}

// Of a rank that its agent killed.
bool RaisedItsOwn(const RankExit& exit) {
  return exit.has_logged_failure() && !exit.logged_failure().lost_peer();
}

RankExit TakenAtItsWord(RankExit exit) {
  if (exit.has_logged_failure()) *exit.mutable_failure() = exit.logged_failure();
  return exit;
}

Diagnosis BlameExit(const RankExit& exit, const std::string& when) {
  if (exit.killed_for_memory()) {
    return Blame(exit, Attempt::OUT_OF_MEMORY, "was killed by the kernel", when,
                 ", because its node or control group ran out of memory");
  }
  if (!exit.has_failure()) {
    return Blame(exit, Attempt::CRASH, DescribeExit(exit.exit_code(), exit.signal()), when);
  }
  const Attempt::Cause cause = exit.failure().cause();
  const std::string_view message = absl::StripSuffix(exit.failure().message(), ".");
  if (cause == Attempt::OUT_OF_MEMORY) {
    return Blame(exit, cause, "ran out of memory", when, ": ", message);
  }
  if (cause == Attempt::CRASH) return Blame(exit, cause, "failed", when, ": ", message);
  // The fault is in the job or its files, whichever rank came upon it.
  Diagnosis diagnosis = Because(cause, message, ".");
  diagnosis.exit = exit;
  return diagnosis;
}

Diagnosis BlameHang(const v1::Report::Ended& ended, const std::string& when) {
  const std::string span = FormatSpan(absl::Seconds(ended.hung_seconds()));
  const auto& exits = ended.exits();
  if (const auto exit = std::ranges::find_if(exits, &RankExit::suspended); exit != exits.end()) {
    return Blame(*exit, Attempt::HANG, "was suspended", when, ", and the job stood still for ",
                 span);
  }
  if (const auto exit = std::ranges::find_if(exits, &RankExit::has_logged_failure);
      exit != exits.end()) {
    return Blame(TakenAtItsWord(*exit), Attempt::HANG, "raised an exception", when,
                 " but did not exit, and the job stood still for ", span);
  }
  Diagnosis diagnosis = Because(Attempt::HANG, "It gave no sign of life for ", span, when, ".");
  const auto first = std::ranges::min_element(exits, {}, &RankExit::rank);
  diagnosis.exit = *first;
  if (exits.size() == 1) diagnosis.culprit_rank = first->rank();
  return diagnosis;
}

Diagnosis BlameFault(const v1::Report::Ended& ended, const std::string& when) {
  const auto& exits = ended.exits();
  if (const auto first = std::ranges::find_if(exits, IsFirstCause); first != exits.end()) {
    Diagnosis diagnosis = BlameExit(*first, when);
    // Which of them raised first is not known, since a rank may be slow to exit.
    const auto other = std::ranges::find_if(exits, RaisedItsOwn);
    if (other != exits.end()) {
      absl::StrAppend(&diagnosis.detail, " Rank ", other->rank(), " had also raised ",
                      absl::StripSuffix(other->logged_failure().message(), "."), ".");
    }
    return diagnosis;
  }
  if (ended.hung_seconds() > 0) return BlameHang(ended, when);
  const auto cut_off = std::ranges::find_if(exits, &RankExit::has_failure);
  if (cut_off == exits.end()) {
    return Because(Attempt::NODE_LOST, "Its agent had to end it", when, ", before it could stop.");
  }
  // The peer that was lost may have been slow to exit.
  if (const auto slow = std::ranges::find_if(exits, RaisedItsOwn); slow != exits.end()) {
    return BlameExit(TakenAtItsWord(*slow), when);
  }
  const auto early = std::ranges::find_if(exits, &RankExit::has_finished);
  Diagnosis diagnosis = Because(
      Attempt::CRASH, "Rank ", cut_off->rank(), " lost touch with the others", when,
      early == exits.end() ? "" : absl::StrCat(", and rank ", early->rank(), " exited with 0"),
      ": ", cut_off->failure().message());
  diagnosis.exit = *cut_off;
  return diagnosis;
}

}  // namespace

bool WasSignalled(const v1::Report::Ended& ended) {
  return std::ranges::any_of(ended.exits(), &RankExit::signalled);
}

Diagnosis DiagnoseCommand(const v1::Report::Ended& ended, const CommandAttempt& attempt) {
  const auto& exits = ended.exits();
  const std::string at = attempt.reports ? absl::StrCat(" at step ", attempt.step) : "";
  std::string when =
      attempt.step == 0 ? " before step 1" : absl::StrCat(" after step ", attempt.step);
  if (!attempt.reports) when.clear();

  if (!ended.never_started() && !exits.empty() && std::ranges::all_of(exits, &RankExit::finished)) {
    return Because(Attempt::COMPLETED, "It ran to the end", at.empty() ? "" : ",", at, ".");
  }
  if (attempt.order == v1::Task::KILL)
    return Because(Attempt::CANCELLED, "It was cancelled", at, ".");
  const bool signalled = WasSignalled(ended);
  if (!ended.never_started() && !signalled &&
      !std::ranges::all_of(exits, &RankExit::has_finished)) {
    return BlameFault(ended, when);
  }
  if (attempt.order == v1::Task::STOP) {
    return Because(Attempt::PAUSED, "It was paused", at, signalled ? ", by SIGTERM." : ".");
  }
  if (signalled)
    return Because(Attempt::PREEMPTED, "A node shut down, and it was sent SIGTERM", at, ".");
  if (ended.never_started() || std::ranges::any_of(exits, &RankExit::asked_to_stop)) {
    return Because(Attempt::PREEMPTED, "A node shut down, and it stopped", at,
                   " with nothing lost.");
  }
  // Queueing it again is free, so it must not be a way to loop for ever.
  return attempt.step > attempt.start_step
             ? Because(Attempt::PREEMPTED, "It stopped", at, " of its own accord, to go on later.")
             : Because(Attempt::CRASH, "It stopped unasked, having made no step.");
}

}  // namespace ballast
