#pragma once

#include <SQLiteCpp/SQLiteCpp.h>

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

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

// A job's steps, taken `width` at a time.
struct Series {
  static constexpr std::array kColumns = {
      "step",          "loss",       "loss_min",  "loss_max",    "grad_norm",
      "grad_norm_max", "loss_scale", "overflows", "checkpoints", "validation_loss"};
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
  // Those that have not ended, or did so after `since`.
  std::vector<v1::JobRecord> RecentJobs(absl::Time since);
  // Newest first, each with its sequence number, from just before `before`.
  std::vector<std::pair<int64_t, v1::Job>> ListJobs(const v1::ListJobsRequest& filter,
                                                    int64_t before, int limit);
  // By the state's name.
  std::map<std::string, int64_t> CountJobs();
  // For usage and the filter by cause. Call as an attempt starts, and as it ends.
  void RecordAttempt(const std::string& job_id, const v1::Attempt& attempt);
  std::vector<v1::Usage> SumUsage(absl::Time since, absl::Time now);

  // A step that is there already takes only the new validation loss.
  void PutStep(const std::string& job_id, const v1::Step& step);
  double SecondsOfStepsAfter(const std::string& job_id, int step);
  void DeleteStepsAfter(const std::string& job_id, int step);
  std::vector<v1::Step> ListSteps(const std::string& job_id, int64_t after, int limit);

  // The steps after `after`, up to `last`, have no rows, as happens with a script.
  void PassSteps(const std::string& job_id, int after, int last);
  void MarkSaved(const std::string& job_id, int step);
  // At most `points` and one more. `last` must not be past the job's step.
  Series ReadSeries(const std::string& job_id, int64_t first, int64_t last, int points);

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
  v1::JobRecord ReadJob(const SQLite::Column& blob);

  std::unique_ptr<SQLite::Database> db_;
  std::map<std::string, SQLite::Statement> statements_;
};

}  // namespace ballast
