#pragma once

#include <SQLiteCpp/SQLiteCpp.h>

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "ballast/v1/coordinator.pb.h"
#include "ballast/v1/store.pb.h"

namespace ballast {

struct StoredCheckpoint {
  // Rises with each commit.
  int64_t sequence = 0;
  v1::Checkpoint checkpoint;
  v1::TrainState state;
};

struct StoredToken {
  int64_t sequence = 0;
  std::string hash;
  v1::Token token;
};

struct Loan {
  std::string borrower;
  std::string lender;
  // Empty if only the lender's inputs are needed.
  std::string checkpoint;
};

struct TrackerCursor {
  std::string job_id;
  std::string tracker;
  // The last that it has; -1 before even the baseline.
  int step = -1;
};

struct Notification {
  int64_t sequence = 0;
  // Or a sweep's.
  std::string job_id;
  std::string url;
  std::string text;
  absl::Time time;
};

// A job's steps, taken `width` at a time.
struct Series {
  static constexpr std::array kColumns = {"step",          "loss",
                                          "loss_min",      "loss_max",
                                          "grad_norm",     "grad_norm_max",
                                          "loss_scale",    "overflows",
                                          "checkpoints",   "validation_loss",
                                          "learning_rate", "tokens_per_second"};
  using Point = std::array<std::optional<double>, kColumns.size()>;

  int64_t width = 1;
  std::vector<Point> points;
  // By name, the mean at each point.
  std::map<std::string, std::vector<std::optional<double>>> logged = {};
};

// Every query that the server makes, on one connection and for one thread at a
// time. The caller opens the transaction and catches SQLite::Exception.
class Store {
 public:
  explicit Store(std::unique_ptr<SQLite::Database> db) : db_(std::move(db)) {}

  SQLite::Database& database() { return *db_; }

  void InsertJob(const v1::JobRecord& record, const std::string& request_id);
  // The attempts in `record` are saved apart, with PutAttempt.
  void UpdateJob(const v1::JobRecord& record);
  void PutAttempt(const std::string& job_id, const v1::Attempt& attempt);
  // With all its rows, but for its usage.
  void DeleteJob(const std::string& id);
  std::optional<v1::JobRecord> FindJob(const std::string& id);
  std::optional<v1::JobRecord> FindRequest(const std::string& request_id);
  std::vector<std::string> JobIds();
  // The id of the one job, or sweep, that has `word` for its id, its name or the start of its id.
  // NOT_FOUND if none has, and INVALID_ARGUMENT if several have.
  absl::StatusOr<std::string> ResolveJob(const std::string& word);
  absl::StatusOr<std::string> ResolveSweep(const std::string& word);
  // Brings the records that earlier releases wrote up to date.
  void UpgradeJobs();
  // Those that have not ended, or did so after `since`.
  std::vector<v1::JobRecord> RecentJobs(absl::Time since);
  // Newest first, each with its sequence number, from just before `before`.
  std::vector<std::pair<int64_t, v1::Job>> ListJobs(const v1::ListJobsRequest& filter,
                                                    int64_t before, int limit);
  // For a filter that NeedsSearch, which reads every job. Each comes with its place, from 1.
  absl::StatusOr<std::vector<std::pair<int64_t, v1::Job>>> SearchJobs(
      const v1::ListJobsRequest& filter, int64_t skip, int limit);
  static bool NeedsSearch(const v1::ListJobsRequest& filter);
  // By the state's name.
  std::map<std::string, int64_t> CountJobs();
  // For usage and the filter by cause. Call as an attempt starts, and as it ends.
  void RecordAttempt(const std::string& job_id, const v1::Attempt& attempt);
  std::vector<v1::Usage> SumUsage(absl::Time since, absl::Time now);

  // A step that is there already takes only what an evaluation adds.
  void PutStep(const std::string& job_id, const v1::Step& step);
  // With their evaluations, here and in the next.
  double SecondsOfStepsAfter(const std::string& job_id, int step);
  void DeleteStepsAfter(const std::string& job_id, int step);
  std::vector<v1::Step> ListSteps(const std::string& job_id, int64_t after, int limit);

  // The steps after `after`, up to `last`, have no rows, as happens with a script.
  void PassSteps(const std::string& job_id, int after, int last);
  void MarkSaved(const std::string& job_id, int step);
  // At most `points` and one more. `last` must not be past the job's step.
  Series ReadSeries(const std::string& job_id, int64_t first, int64_t last, int points);

  // Evaluations and results (evaluations.cc).
  void PutEvaluation(const std::string& job_id, const v1::Evaluation& evaluation);
  // Oldest first, from step `from`.
  std::vector<v1::Evaluation> ListEvaluations(const std::string& job_id, int64_t from, int limit);
  // The step of the oldest among that many of the newest.
  int FirstOfNewestEvaluations(const std::string& job_id, int count);
  v1::Results ReadResults(const v1::Job& job);
  std::optional<double> MeanLoss(const std::string& job_id);
  v1::Comparison::Parting FindParting(const v1::Job& first, const v1::Job& second);

  // Forks and sweeps (forks.cc). These settings replace any later ones.
  void PutSettings(const std::string& job_id, const v1::Settings& settings);
  std::vector<v1::Settings> ListSettings(const std::string& job_id);
  // Steps and evaluations up to that step.
  void CopyHistory(const std::string& from, const std::string& to, int last_step);
  void PutLoan(const Loan& loan);
  void DeleteLoan(const std::string& borrower);
  // Those in which the job has either part.
  std::vector<Loan> LoansOf(const std::string& job_id);
  void DeferDeletion(const std::string& job_id, const std::string& folder);
  void EndDeferral(const std::string& job_id);
  std::optional<std::string> DeferredDeletion(const std::string& job_id);
  // The borrowers, and the jobs whose deletion is deferred.
  std::vector<std::string> JobsInLoans();
  void PutSweep(const v1::SweepRecord& record, const std::string& request_id = "");
  void DeleteSweep(const std::string& id);
  std::optional<v1::SweepRecord> FindSweep(const std::string& id);
  std::optional<v1::SweepRecord> FindSweepRequest(const std::string& request_id);
  // Newest first, each with its sequence number, from just before `before`.
  std::vector<std::pair<int64_t, v1::SweepRecord>> ListSweeps(int64_t before, int limit);
  std::vector<v1::SweepRecord> UnendedSweeps();

  // Exports (exports.cc), with those that are marked as deleted. Lists are oldest first.
  void PutExport(const v1::ExportRecord& record);
  void DeleteExport(const std::string& id);
  std::optional<v1::ExportRecord> FindExport(const std::string& id);
  std::vector<v1::ExportRecord> ExportsOf(const std::string& job_id);
  std::vector<v1::ExportRecord> AllExports();

  // What is owed to trackers and webhooks (outbox.cc).
  void SetTrackerDue(const std::string& job_id, const std::string& tracker, bool due);
  void AdvanceTracker(const TrackerCursor& cursor);
  std::vector<TrackerCursor> DueTrackers();
  void AddNotification(const Notification& notification);
  void DeleteNotification(int64_t sequence);
  // The oldest for each address.
  std::vector<Notification> NextNotifications();

  void AddEvent(const std::string& job_id, const v1::Event& event);
  std::vector<v1::Event> ListEvents(const std::string& job_id, int64_t after, int limit);

  // Replaces the row of the same path, which keeps its place.
  void PutCheckpoint(const std::string& job_id, const StoredCheckpoint& stored);
  void MoveCheckpoint(StoredCheckpoint stored, const std::string& path);
  void DeleteCheckpoint(const std::string& path);
  // Oldest first. A limit of -1 is none.
  std::vector<StoredCheckpoint> ListCheckpoints(const std::string& job_id, int64_t after = 0,
                                                int limit = -1);

  void PutNode(const v1::NodeRecord& record);
  void DeleteNode(const std::string& name);
  std::vector<v1::NodeRecord> ListNodes();

  void PutToken(const StoredToken& stored);
  // Oldest first. A limit of -1 is none.
  std::vector<StoredToken> ListTokens(int64_t after = 0, int limit = -1);

  // Returns whether it was another, or none.
  bool SetStorageFolder(const std::string& folder);

 private:
  // A cached statement with `values` bound in order.
  template <typename... Values>
  SQLite::Statement& Query(const std::string& sql, const Values&... values);
  std::vector<v1::JobRecord> ReadJobs(SQLite::Statement& query);
  void Summarize(const std::string& job_id, int step);
  absl::StatusOr<std::string> Resolve(const std::string& noun, const std::string& word);
  static std::string FactsOf(const v1::Job& job);
  v1::JobRecord ReadJob(const SQLite::Column& blob);

  std::unique_ptr<SQLite::Database> db_;
  std::map<std::string, SQLite::Statement> statements_;
};

}  // namespace ballast
