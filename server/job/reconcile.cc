// Lifecycle: bringing a job's record into line with its folder.
#include <algorithm>

#include "common/base/proto_json.h"
#include "common/base/units.h"
#include "common/storage/fence.h"
#include "common/storage/job_folder.h"
#include "server/job/lifecycle.h"

namespace ballast {
namespace {

using v1::Attempt;
using v1::Event;

// Most tasks leave no folder, and agents may still hold some that the database has missed.
constexpr int kUnseenTasks = 1000;
// For nodes to notice that the storage is back, so that the job can return to its snapshot.
constexpr absl::Duration kNodesDelay = absl::Seconds(2);

}  // namespace

void Lifecycle::MoveTo(const Path& folder) {
  const Path before = job_.folder();
  if (folder == before) return;
  job_.set_folder(folder);
  for (const StoredCheckpoint& stored : store_.ListCheckpoints(job_.id())) {
    store_.MoveCheckpoint(stored, Moved(stored.checkpoint.path(), before, folder));
  }
  for (std::string& path : *record_.mutable_discarded()) path = Moved(path, before, folder);
  if (record_.has_running()) {
    Running& running = *record_.mutable_running();
    running.set_checkpoint(Moved(running.checkpoint(), before, folder));
  }
  if (record_.has_plan()) FollowStorage(folder.parent_path(), *record_.mutable_plan());
  Note(Event::WARNING,
       absl::StrCat("Its folder has moved from ", before.native(), " to ", folder.native(), "."));
}

void Lifecycle::Reconcile(const Findings& findings) {
  if (record_.has_running() || findings.version != VersionOf(record_)) return;
  if (!record_.closed_reason().empty()) return record_.clear_unsearched();
  const bool waited = record_.awaits_storage();
  record_.set_unsearched(!findings.readable.ok());
  record_.set_awaits_storage(!findings.readable.ok());
  if (!findings.readable.ok()) {
    if (IsStopped(job_.state())) return;
    job_.set_state_reason(
        absl::StrCat("Waiting for its storage: ", AsUtf8(findings.readable.message()), "."));
    if (!waited) Note(Event::WARNING, job_.state_reason());
    return;
  }
  if (waited) {
    job_.set_state_reason(IsStopped(job_.state()) ? job_.state_reason() : "Its storage is back.");
    *record_.mutable_not_before() = ToProto(record_.has_snapshot() ? now_ + kNodesDelay : now_);
  }
  MoveTo(findings.folder);
  if (!findings.unknown_attempts.empty() || findings.last_task > record_.tasks_issued()) {
    record_.set_tasks_issued(std::max(record_.tasks_issued(), findings.last_task) + kUnseenTasks);
    DropSnapshot();
  }
  for (const int ranks : findings.unknown_attempts) AddUnknownAttempt(ranks);
  // All attempts of a command share its files, so one that lives on must be dead first.
  const bool may_live = can().shares_files && !job_.attempts().empty() &&
                        (record_.cut_off() || !findings.unknown_attempts.empty());
  if (may_live) {
    *record_.mutable_not_before() =
        ToProto(std::max(FromProto(record_.not_before()), now_ + kFenceDelay));
  }
  record_.clear_cut_off();
  DropCheckpoints(
      [&](const auto& each) { return std::ranges::count(findings.gone, each.path()) > 0; });
  if (!findings.checkpoints.empty()) AdoptFound(findings);
  if (job_.state() == v1::Job::PAUSED) Rewind();
}

void Lifecycle::AddUnknownAttempt(int ranks) {
  Attempt& added = *job_.add_attempts();
  added.set_number(job_.attempts_size());
  *added.mutable_start_time() = *added.mutable_end_time() = ToProto(now_);
  added.set_cause(Attempt::NODE_LOST);
  added.set_detail("Only its folder tells of it: the database is an older copy.");
  while (added.ranks_size() < ranks) {
    Attempt::Rank& rank = *added.add_ranks();
    rank.set_rank(added.ranks_size() - 1);
    rank.set_node("(unknown)");
  }
  store_.PutAttempt(job_.id(), added);
  record_.clear_rolling_back();
  Note(Event::WARNING, absl::StrCat("Attempt ", added.number(), " was found. ", added.detail()));
}

void Lifecycle::AdoptFound(const Findings& findings) {
  const v1::Manifest& manifest = findings.manifest;
  if (!findings.unknown_attempts.empty()) AdoptSettings(manifest);
  record_.clear_rolling_back();
  bool has_gap = false;
  const auto advance = [&](const v1::RankReport::Progress& progress) {
    const int before = progress.state().step() - (progress.has_step() ? 1 : 0);
    has_gap = has_gap || before > job_.step();
    Advance(progress);
  };
  const auto first = std::ranges::find_if(
      findings.missed, [](const v1::RankReport& each) { return each.progress().has_step(); });
  if (first != findings.missed.end() && first->progress().state().step() <= job_.step()) {
    job_.set_step(first->progress().state().step() - 1);
    DiscardLaterRows();
  }
  for (const v1::RankReport& report : findings.missed) {
    report.has_event() ? Note(report.event()) : advance(report.progress());
  }
  if (manifest.state().step() > job_.step()) {
    v1::RankReport::Progress last;
    *last.mutable_state() = manifest.state();
    advance(last);
  }
  // Nothing expires for their sake, since nobody has verified them.
  for (const v1::SavedCheckpoint& saved : findings.checkpoints) Record(saved);
  DropCheckpoints([](const auto&) { return false; });
  if (record_.snapshot().state().step() <= manifest.state().step()) DropSnapshot();
  const std::string news = absl::StrCat("The checkpoint of step ", manifest.state().step(),
                                        " was found in its folder, and is now its newest.");
  Note(
      Event::WARNING,
      news + (has_gap && can().reports_steps ? " The rows of some steps before it are lost." : ""));
  absl::StrAppend(job_.mutable_state_reason(), " ", news);
  attempt().set_action(
      absl::StrCat(attempt().action(), attempt().action().empty() ? "" : " ", news));
}

// The job may have been prepared, or resumed with other settings, since the copy was made.
void Lifecycle::AdoptSettings(const v1::Manifest& manifest) {
  v1::JobSpec spec = manifest.spec();
  // A manifest has the ranks of its attempt, and no secrets.
  *spec.mutable_resources() = job_.spec().resources();
  *spec.mutable_env() = job_.spec().env();
  *job_.mutable_spec() = spec;
  *record_.mutable_plan() = manifest.plan();
  FollowStorage(Path(job_.folder()).parent_path(), *record_.mutable_plan());
  record_.clear_plan_outdated();
}

}  // namespace ballast
