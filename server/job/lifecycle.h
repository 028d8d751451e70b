// Everything that can happen to one job.
//
// Invariants: a job has at most one task, and only that task's reports count.
// SUCCEEDED and PAUSED mean that the job's step is its newest checkpoint's and
// that it holds nothing; of a command, only the last. An attempt begins by discarding
// all later history. A snapshot on record is never older than the newest checkpoint.
// After any task whose reports may be incomplete, the job's folder is searched before the next
// attempt. Only a checkpoint that has been discarded is ever deleted.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/job/abilities.h"
#include "common/job/records.h"
#include "server/recovery/policy.h"
#include "server/scheduler/packing.h"
#include "server/storage/search.h"
#include "server/store/store.h"

namespace ballast {

// What must be done outside the database once a transaction is durable.
struct Effects {
  std::set<std::string> nodes_with_new_orders;
  // Jobs whose folders are to be cleaned up, and searched.
  std::set<std::string> untidy_jobs;
  std::set<std::string> unsearched_jobs;
  std::vector<double> recovery_seconds;
  std::vector<double> stall_seconds;
  std::vector<double> queue_seconds;
  // Whose records have been saved, and whose agents have been heard.
  std::set<std::string> changed_jobs;
  std::set<std::string> heard_nodes;
  // Nodes that an attempt's end is blamed on. Cluster takes these itself.
  std::vector<std::string> faulty_nodes;
};

// Edits `record` and the job's rows within the caller's transaction. Save writes
// the record back. A method that returns an error has changed nothing.
class Lifecycle {
 public:
  Lifecycle(v1::JobRecord& record, Store& store, Effects& effects, absl::Time now)
      : record_(record), job_(*record.mutable_job()), store_(store), effects_(effects), now_(now) {}

  // What users ask for (requests.cc).
  void Submit();
  absl::Status Pause();
  absl::Status Cancel();
  absl::Status Resume(const v1::ResumeJobRequest& request);
  // Forgets the checkpoints of a stopped job, whose folder the caller then deletes.
  absl::Status DropFiles();
  void TakeEnvironment(const v1::Environment& environment);
  // `max_slots` is 0 for no limit.
  void Limit(int max_slots) { record_.set_max_slots(max_slots); }
  const v1::Job& job() const { return job_; }

  // What the scheduler decides (lifecycle.cc).
  void StartPreparation(const std::string& node);
  // `address` is that of the first share's node.
  void StartAttempt(const std::vector<Share>& shares, const std::string& address);
  // Has the attempt save and stop, unless the save fails.
  void Yield(v1::Attempt::Cause cause, const std::string& reason);
  // Turns the job's snapshot into a checkpoint, or drops it if there is one already.
  void SaveSnapshot();
  // Carries out a pause that has waited for the storage.
  void FinishPause() { Stop(v1::Job::PAUSED, std::string(record_.pause_reason())); }

  // What agents report (reports.cc), or fail to (parts.cc).
  void Apply(const std::string& node, const v1::Report& report);
  // With `cut_off`, its ranks may live on there.
  void LoseNode(const std::string& node, const std::string& detail, bool cut_off);

  // What the job's folder shows (reconcile.cc).
  void MoveTo(const Path& folder);
  void Reconcile(const Findings& findings);
  void NoteDeleted(const std::vector<std::string>& paths);

  void Note(v1::Event::Kind kind, const std::string& message);

  void Save();

 private:
  const Abilities& can() const { return AbilitiesOf(job_.spec()); }
  using Running = v1::JobRecord::Running;

  // requests.cc: heads for `state`, by way of `order` if there is a task to end.
  void Ask(v1::Job::State state, v1::Task::Order order, const std::string& meanwhile,
           const std::string& reason);

  // reports.cc: news from a task that is running.
  void ApplyRankReport(int rank, const v1::RankReport& report);
  void NoteFailedSave(const v1::RankReport::SaveFailed& failed);
  void Begin(const v1::RankReport::Started& started);
  void BeginScript(const v1::RankReport::Started& started);
  // Ends the recovery, if there is one.
  void GoOn(absl::Time began);
  void Advance(const v1::RankReport::Progress& progress);
  void Commit(const v1::SavedCheckpoint& saved);
  void Record(const v1::SavedCheckpoint& saved);
  std::vector<v1::Checkpoint> Checkpoints();
  // Discards those that `unwanted` picks, and counts the bytes of the rest.
  void DropCheckpoints(const std::function<bool(const v1::Checkpoint&)>& unwanted);

  // parts.cc: a task ends once it has on all its nodes.
  void EndPart(const std::string& node, const v1::Report::Ended& ended);
  Diagnosis DiagnoseAttempt();

  // endings.cc: what follows from a task's end.
  void EndPreparation(const v1::Report::Ended& ended);
  void AdoptPlan(const v1::PlanReport& result);
  void EndAttempt(Diagnosis diagnosis, const v1::Report::Ended& ended);
  JobHistory HistoryAfter(const Running& running);
  void CarryOut(const RecoveryDecision& decision, const Diagnosis& diagnosis);
  void EndRescue(const v1::Report::Ended& ended);
  void AwaitStorage();
  void MarkDamaged(const std::string& path, const std::string& why);
  // Stops a job that has no task, after one try at saving its snapshot.
  void Stop(v1::Job::State state, const std::string& reason);

  // reconcile.cc
  void AddUnknownAttempt(int ranks);
  void AdoptFound(const Findings& findings);
  void AdoptSettings(const v1::Manifest& manifest);

  // lifecycle.cc
  Running& Issue(const Spread& spread, Running::Kind kind);
  void Reorder(const Running& running);
  void Order(v1::Task::Order order, const std::string& reason);
  Running Release();
  // What the task does when it is asked to stop, for people.
  std::string_view Halting() const;
  // Goes back to the snapshot if there is one, else to the newest checkpoint.
  void Rewind();
  void GoBackTo(const v1::TrainState& state);
  void DiscardLaterRows();
  std::optional<StoredCheckpoint> NewestCheckpoint();
  // 0 if there is none.
  int NewestCheckpointStep();
  void DropSnapshot();
  void Adopt(const v1::TrainState& state);
  // Adds to what the last fault has cost.
  void Charge(int steps, double seconds);
  void ChargeUntil(absl::Time time);
  void SetState(v1::Job::State state, const std::string& reason);
  void Note(v1::Event event);
  v1::Attempt& attempt() { return *job_.mutable_attempts()->rbegin(); }

  v1::JobRecord& record_;
  v1::Job& job_;
  Store& store_;
  Effects& effects_;
  absl::Time now_;
};

}  // namespace ballast
