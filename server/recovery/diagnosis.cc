#include "server/recovery/diagnosis.h"

#include <algorithm>

#include "absl/strings/strip.h"
#include "common/base/units.h"
#include "common/ipc/process.h"
#include "common/job/abilities.h"

namespace ballast {
namespace {

using v1::Attempt;
using v1::RankExit;

template <typename... Parts>
Diagnosis Because(Attempt::Cause cause, const Parts&... parts) {
  return {.cause = cause, .culprit_rank = {}, .detail = absl::StrCat(parts...)};
}

Diagnosis With(const RankExit& exit, Diagnosis diagnosis) {
  diagnosis.exit = exit;
  return diagnosis;
}

template <typename... Parts>
Diagnosis Blame(const RankExit& exit, Attempt::Cause cause, const Parts&... parts) {
  return {.cause = cause,
          .culprit_rank = exit.rank(),
          .detail = absl::StrCat("Rank ", exit.rank(), " ", parts..., "."),
          .exit = exit};
}

template <typename Test>
const RankExit* Find(const v1::Report::Ended& ended, Test test) {
  const auto exit = std::ranges::find_if(ended.exits(), test);
  return exit == ended.exits().end() ? nullptr : &*exit;
}

bool IsFirstCause(const RankExit& exit) {
  if (exit.has_failure()) return !exit.failure().lost_peer();
  return !exit.killed_by_agent() && !exit.has_finished();
}

// Of a rank that its agent killed.
bool RaisedItsOwn(const RankExit& exit) {
  return exit.has_logged_failure() && !exit.logged_failure().lost_peer();
}

RankExit WithLoggedFailure(RankExit exit) {
  *exit.mutable_failure() = exit.logged_failure();
  return exit;
}

// These three begin with a space, or are empty.
std::string After(const AttemptFacts& attempt) {
  if (!attempt.reports) return "";
  return attempt.step == 0 ? " before step 1" : absl::StrCat(" after step ", attempt.step);
}

std::string_view Doing(Attempt::Phase phase) {
  switch (phase) {
    case Attempt::STARTING:
      return " while starting";
    case Attempt::FORWARD:
      return " in the forward pass";
    case Attempt::BACKWARD:
      return " in the backward pass";
    case Attempt::UPDATING:
      return " in the update";
    case Attempt::EVALUATING:
      return " in an evaluation";
    case Attempt::SAVING:
      return " in a save";
    default:
      return "";
  }
}

// Memory runs out in the step that is under way, unless the rank is between steps.
std::string Where(Attempt::Phase phase, const AttemptFacts& attempt) {
  if (attempt.reports && (phase == Attempt::FORWARD || phase == Attempt::BACKWARD)) {
    return absl::StrCat(" in step ", attempt.step + 1);
  }
  return absl::StrCat(Doing(phase), phase == Attempt::STARTING ? "" : After(attempt));
}

Diagnosis BlameExit(const RankExit& exit, const AttemptFacts& attempt) {
  // A script fails of its loader's worker being killed.
  if (exit.killed_for_memory() && (attempt.runs_user_code || !exit.has_failure())) {
    return Blame(exit, Attempt::OUT_OF_MEMORY, "was killed by the kernel",
                 Where(exit.phase(), attempt),
                 ", because its node or control group ran out of memory");
  }
  if (!exit.has_failure()) {
    return Blame(exit, Attempt::CRASH, DescribeExit(exit.exit_code(), exit.signal()),
                 After(attempt));
  }
  const Attempt::Cause cause = exit.failure().cause();
  const std::string_view message = absl::StripSuffix(exit.failure().message(), ".");
  if (cause == Attempt::OUT_OF_MEMORY) {
    return Blame(exit, cause, "ran out of memory", Where(exit.phase(), attempt), ": ", message);
  }
  if (cause == Attempt::CRASH) return Blame(exit, cause, "failed", After(attempt), ": ", message);
  // The fault is in the job or its files, whichever rank came upon it.
  return With(exit, Because(cause, message, message.ends_with('?') ? "" : "."));
}

Diagnosis BlameHang(const v1::Report::Ended& ended, const AttemptFacts& attempt) {
  const std::string span = FormatSpan(absl::Seconds(ended.hung_seconds()));
  const std::string after = After(attempt);
  const auto& exits = ended.exits();
  if (const RankExit* exit = Find(ended, &RankExit::suspended)) {
    return Blame(*exit, Attempt::HANG, "was suspended", after, ", and the job stood still for ",
                 span);
  }
  const RankExit& quietest = *std::ranges::max_element(exits, {}, &RankExit::silent_seconds);
  if (2 * quietest.silent_seconds() > ended.hung_seconds()) {
    return Blame(quietest, Attempt::HANG, "stopped running", Doing(quietest.phase()), after,
                 ", and was silent for ", span);
  }
  if (const RankExit* exit = Find(ended, &RankExit::has_logged_failure)) {
    return Blame(WithLoggedFailure(*exit), Attempt::HANG, "raised an exception", after,
                 " but did not exit, and the job stood still for ", span);
  }
  if (attempt.runs_user_code) {
    Diagnosis diagnosis =
        With(*std::ranges::min_element(exits, {}, &RankExit::rank),
             Because(Attempt::HANG, "It gave no sign of life for ", span, after, "."));
    if (exits.size() == 1) diagnosis.culprit_rank = diagnosis.exit.rank();
    return diagnosis;
  }
  // The others wait in a collective that this one has not reached.
  const auto [last, first] = std::ranges::minmax_element(exits, {}, &RankExit::collectives);
  if (last->collectives() < first->collectives() || exits.size() == 1) {
    return Blame(*last, Attempt::HANG, "stood still for ", span, Doing(last->phase()), after,
                 ", and did not arrive at collective ", last->collectives() + 1);
  }
  return With(
      *last, Because(Attempt::HANG, "All ranks stood still for ", span, Doing(last->phase()), after,
                     ". None lags behind, so a device or the network may be stuck."));
}

Diagnosis BlameFault(const v1::Report::Ended& ended, const AttemptFacts& attempt) {
  const RankExit* raised = Find(ended, RaisedItsOwn);
  if (const RankExit* first = Find(ended, IsFirstCause)) {
    Diagnosis diagnosis = BlameExit(*first, attempt);
    // Which of them raised first is not known, since a rank may be slow to exit.
    if (raised != nullptr) {
      absl::StrAppend(&diagnosis.detail, " Rank ", raised->rank(), " had also raised ",
                      absl::StripSuffix(raised->logged_failure().message(), "."), ".");
    }
    return diagnosis;
  }
  if (ended.hung_seconds() > 0) return BlameHang(ended, attempt);
  const RankExit* cut_off = Find(ended, &RankExit::has_failure);
  if (cut_off == nullptr) {
    return Because(Attempt::NODE_LOST, "Its agent had to end it", After(attempt),
                   ", before it could ", attempt.runs_user_code ? "stop." : "save.");
  }
  // The peer that was lost may have been slow to exit.
  if (raised != nullptr) return BlameExit(WithLoggedFailure(*raised), attempt);
  const RankExit* early =
      Find(ended, [](const RankExit& exit) { return exit.has_finished() && exit.signal() == 0; });
  return With(
      *cut_off,
      Because(Attempt::CRASH, "Rank ", cut_off->rank(), " lost touch with the others",
              After(attempt),
              early == nullptr ? "" : absl::StrCat(", and rank ", early->rank(), " exited with 0"),
              ": ", cut_off->failure().message()));
}

// What a node is to blame for, whatever its ranks did.
std::optional<Diagnosis> BlameNode(const v1::JobRecord::Running& running) {
  const v1::Report::Ended& ended = running.outcome();
  if (!running.lost_node().empty()) return Because(Attempt::NODE_LOST, running.lost_detail());
  if (ended.storage_unseen().empty() && ended.job_folder_unseen().empty()) return std::nullopt;
  const bool all_unseen = !ended.storage_unseen().empty();
  Diagnosis diagnosis =
      Because(Attempt::STORAGE, all_unseen ? ended.storage_unseen() : ended.job_folder_unseen());
  diagnosis.node_set_aside = all_unseen;
  if (!all_unseen) diagnosis.exit.mutable_failure()->set_storage_away(true);
  return diagnosis;
}

}  // namespace

bool WasSignalled(const v1::Report::Ended& ended) {
  return std::ranges::any_of(ended.exits(), &RankExit::signalled);
}

Diagnosis Diagnose(const v1::Report::Ended& ended, const AttemptFacts& attempt) {
  const auto& exits = ended.exits();
  const std::string at = attempt.reports ? absl::StrCat(" at step ", attempt.step) : "";
  // If a part never started, the others waited for it in vain and did nothing.
  const bool started = !ended.never_started();
  if (started && !exits.empty() && std::ranges::all_of(exits, &RankExit::finished)) {
    return Because(Attempt::COMPLETED, "It ran to the end", at.empty() ? "" : ",", at, ".");
  }
  if (attempt.order == v1::Task::KILL)
    return Because(Attempt::CANCELLED, "It was cancelled", at, ".");
  const bool signalled = WasSignalled(ended);
  if (started && !signalled && !std::ranges::all_of(exits, &RankExit::has_finished)) {
    return BlameFault(ended, attempt);
  }
  if (attempt.order == v1::Task::STOP) {
    return Because(Attempt::PAUSED, "It was paused", at, signalled ? ", by SIGTERM." : ".");
  }
  if (signalled)
    return Because(Attempt::PREEMPTED, "A node shut down, and it was sent SIGTERM", at, ".");
  if (!started || !attempt.runs_user_code || std::ranges::any_of(exits, &RankExit::asked_to_stop)) {
    return Because(Attempt::PREEMPTED, "A node shut down, and it stopped", at,
                   " with nothing lost.");
  }
  // Queueing it again is free, so it must not be a way to loop for ever.
  return attempt.step > attempt.start_step
             ? Because(Attempt::PREEMPTED, "It stopped", at, " of its own accord, to go on later.")
             : Because(Attempt::CRASH, "It stopped unasked, having made no step.");
}

Diagnosis DiagnoseAttempt(const v1::JobRecord& record) {
  const v1::JobRecord::Running& running = record.running();
  const v1::Job& job = record.job();
  const Attempt& attempt = *job.attempts().rbegin();
  const Abilities& can = AbilitiesOf(job.spec());
  const AttemptFacts facts{.order = running.order(),
                           .start_step = attempt.start_step(),
                           .step = job.step(),
                           .reports = can.reports_steps || running.has_started(),
                           .runs_user_code = can.runs_user_code};
  if (std::optional<Diagnosis> diagnosis = BlameNode(running)) {
    if (running.order() == v1::Task::KILL) diagnosis = Diagnose({}, facts);
    diagnosis->faulty_node = running.lost_node();
    return *diagnosis;
  }
  Diagnosis diagnosis = Diagnose(running.outcome(), facts);
  // A replay may end where the parent did, which need not be this job's end.
  const bool ended_well = diagnosis.cause == Attempt::PREEMPTED ||
                          (diagnosis.cause == Attempt::COMPLETED && record.has_replay());
  if (ended_well && running.stop_step() > 0 && job.step() >= running.stop_step() &&
      !running.outcome().never_started()) {
    return Because(Attempt::REACHED_STEP, "It saved step ", job.step(), ", ",
                   running.stop_step_reason(), ".");
  }
  if (diagnosis.cause == Attempt::PREEMPTED &&
      running.yield_cause() != Attempt::CAUSE_UNSPECIFIED) {
    diagnosis.cause = running.yield_cause();
    diagnosis.detail =
        absl::StrCat(WasSignalled(running.outcome())
                         ? "It was sent SIGTERM"
                         : absl::StrCat("It saved step ", job.step(), " and stopped"),
                     ", ", running.yield_reason(), ".");
  }
  // A command may be missing on only some nodes.
  const bool local = can.runs_user_code && diagnosis.cause == Attempt::INVALID;
  const int culprit = diagnosis.culprit_rank.value_or(local ? diagnosis.exit.rank() : -1);
  if (culprit < 0 || culprit >= attempt.ranks_size()) return diagnosis;
  const std::string& node = diagnosis.node = attempt.ranks(culprit).node();
  // A script's own bug must not cost other jobs a node.
  if (!can.runs_user_code &&
      (diagnosis.cause == Attempt::CRASH || diagnosis.cause == Attempt::HANG)) {
    diagnosis.faulty_node = node;
  }
  if (running.parts_size() > 1) {
    absl::StrAppend(&diagnosis.detail, local ? " That was on " : " That rank ran on ", node, ".");
  }
  return diagnosis;
}

}  // namespace ballast
