#include "server/recovery/diagnosis.h"

#include <algorithm>

#include "absl/strings/strip.h"
#include "common/process.h"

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

Diagnosis Blame(const v1::RankExit& exit, int step) {
  const int rank = exit.rank();
  const std::string when = step == 0 ? " before step 1" : absl::StrCat(" after step ", step);
  if (!exit.has_failure()) {
    // A rank that is killed from outside has no last words.
    const bool spoke = exit.signal() != SIGKILL && !exit.last_lines().empty();
    return Because(Attempt::CRASH, rank, "Rank ", rank, " ",
                   DescribeExit(exit.exit_code(), exit.signal()), when, ".",
                   spoke ? " Its log ends:\n" + exit.last_lines() : "");
  }
  const Attempt::Cause cause = exit.failure().cause();
  const std::string_view message = absl::StripSuffix(exit.failure().message(), ".");
  if (cause == Attempt::OUT_OF_MEMORY) {
    return Because(cause, rank, "Rank ", rank, " ran out of memory in step ", step + 1, ": ",
                   message, ".");
  }
  if (cause == Attempt::CRASH) {
    return Because(cause, rank, "Rank ", rank, " failed", when, ": ", message, ".");
  }
  // The fault is in the job or its files, whichever rank came upon it.
  return Because(cause, std::nullopt, exit.failure().message());
}

}  // namespace

Diagnosis Diagnose(const v1::Report::Ended& ended, v1::Task::Order order, int step) {
  const auto& exits = ended.exits();
  // Also true when the agent never started it.
  const bool clean = std::ranges::all_of(exits, &v1::RankExit::has_finished);
  if (clean && !exits.empty() && exits[0].finished()) {
    return Because(Attempt::COMPLETED, std::nullopt, "It ran to the end, at step ", step, ".");
  }
  if (order == v1::Task::KILL) {
    return Because(Attempt::CANCELLED, std::nullopt, "It was cancelled at step ", step, ".");
  }
  if (clean && order == v1::Task::STOP) {
    return Because(Attempt::PAUSED, std::nullopt, "It was paused at step ", step, ".");
  }
  if (clean) {
    return Because(Attempt::PREEMPTED, std::nullopt, "Its agent shut down, and it stopped at step ",
                   step, " with nothing lost.");
  }
  if (const auto first = std::ranges::find_if(exits, IsFirstCause); first != exits.end()) {
    return Blame(*first, step);
  }
  if (const auto echo = std::ranges::find_if(exits, &v1::RankExit::has_failure);
      echo != exits.end()) {
    return Because(Attempt::CRASH, std::nullopt, "Rank ", echo->rank(),
                   " lost touch with the others after step ", step, ": ",
                   echo->failure().message());
  }
  return Because(Attempt::NODE_LOST, std::nullopt, "Its agent had to end it after step ", step,
                 ", before it could save.");
}

}  // namespace ballast
