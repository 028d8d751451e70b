#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "common/files.h"
#include "server/core/lifecycle.h"

namespace ballast {

// An agent that has been silent this long is lost, with all that it ran.
inline constexpr absl::Duration kNodeTimeout = absl::Seconds(20);
// How long an ended job stays in memory, and so in the metrics.
inline constexpr absl::Duration kLinger = absl::Minutes(5);

// The server's logic: nodes, the queue, and which job a report is about. It has no
// threads, clock or network. The caller runs each change in a transaction, then
// carries out TakeEffects; after a transaction that failed it calls Load.
class Cluster {
 public:
  struct NodeState {
    v1::NodeRecord record;
    // Names the stream that speaks for the node; 0 while there is none.
    int64_t session = 0;
    bool leaving = false;
    absl::Time last_heard = absl::InfiniteFuture();
  };

  Cluster(Store& store, Path storage) : store_(store), storage_(std::move(storage)) {}

  void Load(absl::Time now);
  Effects TakeEffects() { return std::exchange(effects_, {}); }

  // `new_id` is called until it gives one that is unused.
  absl::StatusOr<v1::Job> Create(const v1::CreateJobRequest& request, const std::string& user,
                                 const std::function<std::string()>& new_id, absl::Time now);
  absl::StatusOr<v1::Job> Change(const std::string& id, absl::Time now,
                                 const std::function<absl::Status(Lifecycle&)>& change);

  // Returns the new stream's session.
  absl::StatusOr<int64_t> Attach(const v1::Hello& hello, absl::Time now);
  // Reports that were applied before are passed over.
  absl::Status Receive(const std::string& node, int64_t session, const v1::AgentMessage& message,
                       absl::Time now);
  void Detach(const std::string& node, int64_t session, absl::Time now);
  // Call a few times a second.
  void Tick(absl::Time now);

  v1::Orders OrdersFor(const std::string& node) const;
  // With their states and use filled in.
  std::vector<v1::Node> Nodes() const;
  const NodeState& node(const std::string& name) const { return nodes_.at(name); }
  // Those that have not ended, or did so lately.
  const std::map<std::string, v1::JobRecord>& jobs() const { return jobs_; }

 private:
  Lifecycle Open(v1::JobRecord& record, absl::Time now) { return {record, store_, effects_, now}; }
  void LoseTasksOf(const std::string& node, const std::string& detail, absl::Time now);
  void Schedule(absl::Time now);
  void SchedulePreparations(const std::vector<v1::JobRecord*>& queue, absl::Time now);
  void ScheduleAttempts(const std::vector<v1::JobRecord*>& queue, absl::Time now);
  void Explain(v1::JobRecord& record, const std::string& reason, absl::Time now);
  // The nodes that can take work.
  std::vector<Capacity> Capacities() const;
  // By node: the devices of the ranks that run there.
  std::map<std::string, std::multiset<std::string>> DevicesInUse() const;

  Store& store_;
  Path storage_;
  std::map<std::string, v1::JobRecord> jobs_;
  std::map<std::string, NodeState> nodes_;
  Effects effects_;
  int64_t sessions_ = 0;
  absl::Time last_tick_ = absl::InfinitePast();
};

absl::Status NoSuchJob(const std::string& id);

}  // namespace ballast
