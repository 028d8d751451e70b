// Everything that can happen to one job.
//
// Invariants: a job has at most one task, and only that task's reports count.
// SUCCEEDED and PAUSED mean that the job's step is its newest checkpoint's and
// that it holds nothing. An attempt begins by discarding all later history.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/records.h"
#include "server/recovery/diagnosis.h"
#include "server/scheduler/scheduler.h"
#include "server/store/store.h"

namespace ballast {

// What must be done outside the database once a transaction is durable.
struct Effects {
  std::set<std::string> nodes_with_new_orders;
  // Jobs whose folders may hold checkpoints that the database does not.
  std::set<std::string> untidy_jobs;
  std::vector<double> recovery_seconds;
  std::vector<double> stall_seconds;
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
  absl::Status Resume(v1::JobSpec spec);

  // What the scheduler decides (lifecycle.cc).
  void StartPreparation(const std::string& node);
  void StartAttempt(const Placement& placement);

  // What agents report, or fail to (reports.cc).
  void Apply(const v1::Report& report);
  void LoseNode(const std::string& detail);

  void Save();

 private:
  void ApplyRankReport(int rank, const v1::RankReport& report);
  void Begin(const v1::RankReport::Started& started);
  void Advance(const v1::RankReport::Progress& progress);
  void Commit(const v1::RankReport::Saved& saved);
  void EndPreparation(const v1::Report::Ended& ended);
  void EndAttempt(Diagnosis diagnosis);
  void MarkDamaged(const std::string& path, const std::string& why);

  void Issue(const std::string& node, bool training);
  void Order(v1::Task::Order order, const std::string& reason);
  void Release();
  // Goes back to the newest checkpoint, and returns it.
  std::optional<StoredCheckpoint> Rewind();
  std::optional<StoredCheckpoint> NewestCheckpoint();
  void Adopt(const v1::TrainState& state);
  void SetState(v1::Job::State state, const std::string& reason);
  void Note(v1::Event::Kind kind, const std::string& message);
  void Note(v1::Event event);
  v1::Attempt& attempt() { return *job_.mutable_attempts()->rbegin(); }

  v1::JobRecord& record_;
  v1::Job& job_;
  Store& store_;
  Effects& effects_;
  absl::Time now_;
};

// What the job's node should be running. The job must have a task.
v1::Task TaskOf(const v1::JobRecord& record, const std::string& cache_folder);

}  // namespace ballast
