#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "server/core/cluster.h"
#include "server/metrics/metrics.h"

namespace ballast {

// Gives the cluster its lock, clock, transactions and housekeeping threads.
// Every method may be called from any thread.
class Core {
 public:
  // One stream's view of its node.
  struct Feed {
    std::string node;
    int64_t session = 0;
    int64_t acknowledged = -1;
    int64_t orders_version = -1;
  };

  static absl::StatusOr<std::unique_ptr<Core>> Open(const Path& database, const Path& storage);
  ~Core();

  // Runs `change` in a transaction that is durable on return. One that returns an
  // error must have changed nothing. UNAVAILABLE if the database fails.
  absl::Status Write(const std::function<absl::Status(Cluster&, absl::Time now)>& change);
  // Runs `query` on one consistent view of what is committed, without holding up writes.
  absl::Status Read(const std::function<absl::Status(Store&)>& query);

  // Waits for something to tell the feed's agent. Nothing once its session is over.
  std::optional<v1::ServerMessage> NextMessage(Feed& feed);
  // Waits until some transaction after number `seen` has committed, and returns the latest.
  int64_t AwaitCommit(int64_t seen, absl::Duration timeout);

  std::vector<v1::Node> Nodes();
  // In Prometheus's text format.
  absl::StatusOr<std::string> RenderMetrics();
  void NoteClientCall();
  absl::Duration IdleTime();

 private:
  Core(File lock, Store writer, Store reader, const Path& storage);
  void CarryOut(const Effects& effects);
  void KeepTime();
  void KeepTidy();

  File lock_;
  std::mutex reader_mutex_;
  Store reader_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Store writer_;
  Cluster cluster_;
  // Memory is not known to match the database, so it must be loaded before it is used.
  bool stale_ = true;
  bool stopping_ = false;
  int64_t commits_ = 0;
  std::map<std::string, int64_t> orders_versions_;
  std::set<std::string> untidy_jobs_;
  absl::Time last_busy_;
  Metrics metrics_;

  std::thread clock_;
  std::thread janitor_;
};

}  // namespace ballast
