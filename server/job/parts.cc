// Lifecycle: a task has a part on each of its nodes, and ends when all of them have.
#include <algorithm>

#include "common/checkpoint/snapshot_slot.h"
#include "server/job/lifecycle.h"
#include "server/job/tasks.h"
#include "server/recovery/command_diagnosis.h"

namespace ballast {
namespace {

using Running = v1::JobRecord::Running;
using v1::Attempt;

void KeepShared(const google::protobuf::RepeatedPtrField<v1::Snapshot>& held,
                v1::Report::Ended& outcome) {
  auto& shared = *outcome.mutable_snapshots();
  const auto missing = [&](const v1::Snapshot& snapshot) {
    return std::ranges::none_of(
        held, [&](const v1::Snapshot& each) { return IsSameSnapshot(each, snapshot); });
  };
  shared.erase(std::remove_if(shared.begin(), shared.end(), missing), shared.end());
}

// Whether the other parts can go on to their own ends.
bool WentWell(Running::Kind kind, const v1::Report::Ended& ended) {
  return !ended.exits().empty() &&
         std::ranges::all_of(ended.exits(), [&](const v1::RankExit& exit) {
           return kind == Running::ATTEMPT ? exit.has_finished() || exit.signalled()
                                           : exit.exit_code() == 0 && exit.signal() == 0;
         });
}

}  // namespace

void Lifecycle::LoseNode(const std::string& node, const std::string& detail, bool cut_off) {
  if (HoldsSnapshot(record_, node)) DropSnapshot();
  const Running::Part* part = PartOn(record_, node);
  if (part == nullptr) return;
  Running& running = *record_.mutable_running();
  running.mutable_outcome()->clear_snapshots();
  running.set_snapshot_lost(true);
  if (part->ended()) return;
  if (cut_off) record_.set_cut_off(true);
  if (running.lost_node().empty()) {
    running.set_lost_node(node);
    running.set_lost_detail(detail);
  }
  EndPart(node, {});
}

void Lifecycle::EndPart(const std::string& node, const v1::Report::Ended& ended) {
  Running& running = *record_.mutable_running();
  v1::Report::Ended& outcome = *running.mutable_outcome();
  if (std::ranges::none_of(running.parts(), &Running::Part::ended)) {
    *outcome.mutable_snapshots() = ended.snapshots();
  }
  KeepShared(ended.snapshots(), outcome);
  outcome.mutable_exits()->MergeFrom(ended.exits());
  outcome.set_hung_seconds(std::max(outcome.hung_seconds(), ended.hung_seconds()));
  // A part that we had killed before it began says nothing about why.
  if (ended.never_started() && !running.aborting()) outcome.set_never_started(true);
  if (!ended.storage_unseen().empty()) {
    outcome.set_storage_unseen(absl::StrCat(node, " was not used: ", ended.storage_unseen(), "."));
  }
  if (!ended.job_folder_unseen().empty()) {
    outcome.set_job_folder_unseen(
        absl::StrCat(node, " cannot see the job's folder: ", ended.job_folder_unseen(), "."));
  }
  running.set_aborting(running.aborting() || !WentWell(running.kind(), ended));
  const bool waits_for_port = running.kind() == Running::ATTEMPT && running.rendezvous_port() == 0;
  for (Running::Part& part : *running.mutable_parts()) {
    const bool never_ordered = waits_for_port && part.first_rank() > 0;
    if (part.node() == node || never_ordered) part.set_ended(true);
  }
  Reorder(running);
  if (!std::ranges::all_of(running.parts(), &Running::Part::ended)) return;

  const v1::Report::Ended all = outcome;
  // A lost node's last reports are lost with it, and a rescue may die between saving and saying so.
  if (!running.lost_node().empty() || !all.storage_unseen().empty() ||
      running.kind() == Running::RESCUE) {
    record_.set_unsearched(true);
  }
  if (running.kind() == Running::ATTEMPT) return EndAttempt(DiagnoseAttempt(), all);
  if (!all.job_folder_unseen().empty()) AwaitStorage();
  running.kind() == Running::PREPARATION ? EndPreparation(all) : EndRescue(all);
}

Diagnosis Lifecycle::DiagnoseAttempt() {
  const Running& running = record_.running();
  if (!running.lost_node().empty()) {
    effects_.faulty_nodes.push_back(running.lost_node());
    if (running.order() == v1::Task::KILL) return Diagnose({}, v1::Task::KILL, job_.step());
    return {.cause = Attempt::NODE_LOST, .culprit_rank = {}, .detail = running.lost_detail()};
  }
  if (!running.outcome().storage_unseen().empty() && running.order() != v1::Task::KILL) {
    return {.cause = Attempt::STORAGE,
            .culprit_rank = {},
            .detail = running.outcome().storage_unseen(),
            .node_set_aside = true};
  }
  if (!running.outcome().job_folder_unseen().empty() && running.order() != v1::Task::KILL) {
    Diagnosis diagnosis{.cause = Attempt::STORAGE,
                        .culprit_rank = {},
                        .detail = running.outcome().job_folder_unseen()};
    diagnosis.exit.mutable_failure()->set_storage_away(true);
    return diagnosis;
  }
  const bool command = can().runs_user_code;
  const CommandAttempt facts{.order = running.order(),
                             .start_step = attempt().start_step(),
                             .step = job_.step(),
                             .reports = running.has_started()};
  Diagnosis diagnosis = command ? DiagnoseCommand(running.outcome(), facts)
                                : Diagnose(running.outcome(), running.order(), job_.step());
  if (diagnosis.cause == Attempt::PREEMPTED &&
      running.yield_cause() != Attempt::CAUSE_UNSPECIFIED) {
    diagnosis.cause = running.yield_cause();
    diagnosis.detail =
        absl::StrCat(WasSignalled(running.outcome())
                         ? "It was sent SIGTERM"
                         : absl::StrCat("It saved step ", job_.step(), " and stopped"),
                     ", ", running.yield_reason(), ".");
  }
  // A command may be missing on only some nodes.
  const bool local = command && diagnosis.cause == Attempt::INVALID;
  const int culprit = diagnosis.culprit_rank.value_or(local ? diagnosis.exit.rank() : -1);
  if (culprit < 0 || culprit >= attempt().ranks_size()) return diagnosis;
  const std::string& node = attempt().ranks(culprit).node();
  // A script's own bug must not cost other jobs a node.
  if (!command && (diagnosis.cause == Attempt::CRASH || diagnosis.cause == Attempt::HANG))
    effects_.faulty_nodes.push_back(node);
  if (running.parts_size() > 1)
    absl::StrAppend(&diagnosis.detail, local ? " That was on " : " That rank ran on ", node, ".");
  return diagnosis;
}

}  // namespace ballast
