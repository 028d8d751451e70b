#include "server/job/reconcile.h"

#include <algorithm>

#include "common/base/proto_json.h"
#include "common/base/units.h"
#include "common/remote/inputs.h"
#include "common/storage/fence.h"
#include "common/storage/job_folder.h"
#include "server/job/checkpoints.h"
#include "server/job/holders.h"
#include "server/job/progress.h"

namespace ballast {
namespace {

using v1::Attempt;
using v1::Event;

// Most tasks leave no folder, and agents may still hold some that the database has missed.
constexpr int kUnseenTasks = 1000;
// For nodes to notice that the storage is back, so that the job can return to its snapshot.
constexpr absl::Duration kNodesDelay = absl::Seconds(2);

void AddUnknownAttempt(JobEdit& edit, int ranks) {
  Attempt& added = *edit.job.add_attempts();
  added.set_number(edit.job.attempts_size());
  *added.mutable_start_time() = *added.mutable_end_time() = ToProto(edit.now);
  added.set_cause(Attempt::NODE_LOST);
  added.set_detail("Only its folder tells of it: the database is an older copy.");
  while (added.ranks_size() < ranks) {
    Attempt::Rank& rank = *added.add_ranks();
    rank.set_rank(added.ranks_size() - 1);
    rank.set_node("(unknown)");
  }
  edit.store.PutAttempt(edit.job.id(), added);
  edit.record.clear_rolling_back();
  edit.Note(Event::WARNING,
            absl::StrCat("Attempt ", added.number(), " was found. ", added.detail()));
}

// The job may have been prepared, or resumed with other settings, since the copy was made.
void AdoptSettings(JobEdit& edit, const v1::Manifest& manifest) {
  v1::JobSpec spec = manifest.spec();
  // A manifest has the ranks of its attempt, and no secrets.
  *spec.mutable_resources() = edit.job.spec().resources();
  *spec.mutable_env() = edit.job.spec().env();
  *spec.mutable_notify() = edit.job.spec().notify();
  *spec.mutable_labels() = edit.job.spec().labels();
  // Its node's copy of an upload lay elsewhere.
  if (UploadOf(edit.record.uploads(), edit.job.spec().workdir()) != nullptr) {
    spec.set_workdir(edit.job.spec().workdir());
  }
  // That of a replay has the parent's settings.
  if (manifest.state().step() > edit.record.replay_until()) *edit.job.mutable_spec() = spec;
  edit.record.clear_origin();
  edit.record.clear_held();
  *edit.record.mutable_plan() = manifest.plan();
  FollowStorage(Path(edit.job.folder()).parent_path(), *edit.record.mutable_plan());
  edit.record.clear_plan_outdated();
}

void AdoptFound(JobEdit& edit, const Findings& findings) {
  const v1::Manifest& manifest = findings.manifest;
  if (!findings.unknown_attempts.empty()) AdoptSettings(edit, manifest);
  edit.record.clear_rolling_back();
  bool has_gap = false;
  const auto advance = [&](const v1::RankReport::Progress& progress) {
    const int before = progress.state().step() - (progress.has_step() ? 1 : 0);
    has_gap = has_gap || before > edit.job.step();
    RecordProgress(edit, progress);
  };
  const auto first = std::ranges::find_if(
      findings.missed, [](const v1::RankReport& each) { return each.progress().has_step(); });
  if (first != findings.missed.end() && first->progress().state().step() <= edit.job.step()) {
    edit.job.set_step(first->progress().state().step() - 1);
    DiscardLaterRows(edit);
  }
  for (const v1::RankReport& report : findings.missed) {
    report.has_event() ? edit.Note(report.event()) : advance(report.progress());
  }
  if (manifest.state().step() > edit.job.step()) {
    v1::RankReport::Progress last;
    *last.mutable_state() = manifest.state();
    advance(last);
  }
  // Nothing expires for their sake, since nobody has verified them.
  for (const v1::SavedCheckpoint& saved : findings.checkpoints) RecordCheckpoint(edit, saved);
  DropCheckpoints(edit, [](const auto&) { return false; });
  if (edit.record.snapshot().state().step() <= manifest.state().step()) DropSnapshot(edit);
  const std::string news = absl::StrCat("The checkpoint of step ", manifest.state().step(),
                                        " was found in its folder, and is now its newest.");
  edit.Note(Event::WARNING, news + (has_gap && edit.can().reports_steps
                                        ? " The rows of some steps before it are lost."
                                        : ""));
  absl::StrAppend(edit.job.mutable_state_reason(), " ", news);
  edit.attempt().set_action(
      absl::StrCat(edit.attempt().action(), edit.attempt().action().empty() ? "" : " ", news));
}

}  // namespace

void MoveFolder(JobEdit& edit, const Path& folder) {
  const Path before = edit.job.folder();
  if (folder == before) return;
  edit.job.set_folder(folder);
  for (const StoredCheckpoint& stored : edit.store.ListCheckpoints(edit.job.id())) {
    edit.store.MoveCheckpoint(stored, Moved(stored.checkpoint.path(), before, folder));
  }
  for (std::string& path : *edit.record.mutable_discarded()) path = Moved(path, before, folder);
  if (edit.record.has_running()) {
    Running& running = *edit.record.mutable_running();
    running.set_checkpoint(Moved(running.checkpoint(), before, folder));
  }
  if (edit.record.has_plan()) FollowStorage(folder.parent_path(), *edit.record.mutable_plan());
  if (edit.record.has_origin()) {
    v1::Origin& origin = *edit.record.mutable_origin();
    origin.set_checkpoint(Moved(origin.checkpoint(), before.parent_path(), folder.parent_path()));
    FollowStorage(folder.parent_path(), *origin.mutable_plan());
  }
  edit.Note(Event::WARNING, absl::StrCat("Its folder has moved from ", before.native(), " to ",
                                         folder.native(), "."));
}

void Reconcile(JobEdit& edit, const Findings& findings) {
  if (edit.record.has_running() || findings.version != VersionOf(edit.record)) return;
  if (!edit.record.closed_reason().empty()) return edit.record.clear_unsearched();
  const bool waited = edit.record.awaits_storage();
  edit.record.set_unsearched(!findings.readable.ok());
  edit.record.set_awaits_storage(!findings.readable.ok());
  if (!findings.readable.ok()) {
    if (IsStopped(edit.job.state())) return;
    edit.job.set_state_reason(
        absl::StrCat("Waiting for its storage: ", AsUtf8(findings.readable.message()), "."));
    if (!waited) edit.Note(Event::WARNING, edit.job.state_reason());
    return;
  }
  if (waited) {
    edit.job.set_state_reason(IsStopped(edit.job.state()) ? edit.job.state_reason()
                                                          : "Its storage is back.");
    *edit.record.mutable_not_before() =
        ToProto(edit.record.has_snapshot() ? edit.now + kNodesDelay : edit.now);
  }
  MoveFolder(edit, findings.folder);
  if (!findings.unknown_attempts.empty() || findings.last_task > edit.record.tasks_issued()) {
    edit.record.set_tasks_issued(std::max(edit.record.tasks_issued(), findings.last_task) +
                                 kUnseenTasks);
    DropSnapshot(edit);
  }
  for (const int ranks : findings.unknown_attempts) AddUnknownAttempt(edit, ranks);
  // All attempts of a command share its files, so one that lives on must be dead first.
  const bool may_live = edit.can().shares_files && !edit.job.attempts().empty() &&
                        (edit.record.cut_off() || !findings.unknown_attempts.empty());
  if (may_live) {
    *edit.record.mutable_not_before() =
        ToProto(std::max(FromProto(edit.record.not_before()), edit.now + kFenceDelay));
  }
  edit.record.clear_cut_off();
  DropCheckpoints(
      edit, [&](const auto& each) { return std::ranges::count(findings.gone, each.path()) > 0; });
  if (!findings.checkpoints.empty()) AdoptFound(edit, findings);
  if (edit.job.state() == v1::Job::PAUSED) Rewind(edit);
}

}  // namespace ballast
