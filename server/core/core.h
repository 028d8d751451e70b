#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "common/base/units.h"
#include "server/cluster/cluster.h"
#include "server/core/readers.h"
#include "server/core/watchers.h"
#include "server/metrics/metrics.h"
#include "server/storage/janitor.h"

namespace ballast {

// The way to one agent. Neither call may block.
class AgentFeed {
 public:
  virtual ~AgentFeed() = default;
  virtual void Push(v1::ServerMessage message) = 0;
  virtual void Close(const absl::Status& why) = 0;
};

// Gives the cluster its thread, clock and transactions. Changes that arrive together
// share a transaction, and so one wait for the disk. Any thread may call it.
class Core {
 public:
  // One that returns an error must have changed nothing.
  using Change = std::function<absl::Status(Cluster&, absl::Time now)>;
  using Done = std::function<void(const absl::Status&)>;

  // Fills in the storage's id.
  static absl::StatusOr<std::unique_ptr<Core>> Open(const Path& database, ClusterOptions options);
  ~Core();

  // Changes run in the order given. `done` is called on the cluster's thread once the
  // change is durable, or with UNAVAILABLE if the database fails.
  void Post(Change change, Done done);
  absl::Status Write(const Change& change);
  // Runs `query` on one consistent view of what is committed, without holding up writes.
  absl::Status Read(const std::function<absl::Status(Store&)>& query) {
    return readers_.Read(query);
  }
  // Runs `look` between two transactions, which it holds up.
  void Inspect(const std::function<void(const Cluster&)>& look);

  // Reads the job's folder now, and returns the change that takes in what it holds.
  Change SearchFolder(const std::string& id);

  // Only from within a change. The feed gets what is durable, until its session is over.
  void Subscribe(const std::string& node, int64_t session, std::shared_ptr<AgentFeed> feed);

  // Of a job whose files have been dropped: now, or once no other job needs them.
  absl::Status DeleteFolder(const std::string& id, const Path& folder);

  Watchers& watchers() { return watchers_; }
  UploadIndex& uploads() { return uploads_; }
  const Path& storage() const { return storage_; }
  const Path& database() const { return database_; }
  // In Prometheus's text format.
  absl::StatusOr<std::string> RenderMetrics();
  void NoteClientCall() { last_busy_ = absl::ToUnixMicros(SteadyNow()); }
  absl::Duration IdleTime() const { return SteadyNow() - absl::FromUnixMicros(last_busy_); }

 private:
  struct Work {
    Change change;
    Done done;
    absl::Status status;
  };
  struct Subscription {
    int64_t session = 0;
    std::shared_ptr<AgentFeed> feed;
  };

  Core(File lock, const Path& database, Store writer, ClusterOptions options);
  void Run();
  void Transact(std::vector<Work>& batch);
  void KeepTime(absl::Time now);
  void CarryOut(const Effects& effects);
  std::optional<JobView> View(const std::string& id);
  void CleanUp(const std::string& id);
  // Ends the job's loan if it has its own files, or deletes its folder if that was put off.
  // Returns the checkpoints that it has lent.
  absl::StatusOr<std::set<std::string>> SettleLoans(const std::string& id);
  // Removes the job's exports that are deleted. Returns the checkpoints that others still need.
  absl::StatusOr<std::set<std::string>> SettleExports(const v1::Job& job);
  void Sweep();

  File lock_;
  Path database_;
  Path storage_;
  UploadIndex uploads_;
  Readers readers_;
  Watchers watchers_;
  Metrics metrics_;
  std::atomic<int64_t> last_busy_ = 0;

  std::mutex queue_mutex_;
  std::condition_variable work_came_;
  std::vector<Work> queue_;
  bool stopping_ = false;

  std::mutex cluster_mutex_;
  Store writer_;
  Cluster cluster_;
  // Memory is not known to match the database, so it must be loaded before it is used.
  bool stale_ = true;
  // These belong to the cluster's thread.
  std::map<std::string, Subscription> feeds_;
  absl::Time next_tick_ = absl::InfinitePast();
  absl::Time next_schedule_ = absl::InfinitePast();
  absl::Time swept_ = SteadyNow();
  // From the steady clock to the wall clock.
  absl::Duration clock_offset_ = absl::Now() - SteadyNow();

  std::thread thread_;
  // Apart, so that no restart waits for a deletion.
  Janitor searcher_{[this](const std::string& id) { Post(SearchFolder(id), {}); }};
  Janitor cleaner_{[this](const std::string& id) { CleanUp(id); }};
  Janitor sweeper_{[this](const std::string& /*id*/) { Sweep(); }};
};

}  // namespace ballast
