#pragma once

#include <functional>
#include <limits>
#include <map>
#include <string>
#include <vector>

#include "ballast/v1/coordinator.pb.h"
#include "server/job/edit.h"
#include "server/job/holders.h"
#include "server/job/tasks.h"
#include "server/scheduler/scheduler.h"
#include "server/storage/search.h"
#include "server/storage/upload_index.h"

namespace ballast {

// How long a stopped job stays in memory, and so in the metrics.
inline constexpr absl::Duration kLinger = absl::Minutes(5);

// How long an export is kept once it has ended.
inline constexpr absl::Duration kExportExpiry = absl::Hours(24);

struct ClusterOptions {
  Storage storage;
  // An agent that has been silent this long is lost, with all that it ran.
  absl::Duration node_timeout = absl::Seconds(20);
  // Of jobs that have not stopped.
  int max_queued_jobs = 10'000;
  UploadIndex::Limits uploads = {};
};

// The server's logic: nodes, the queue, and which job a report is about. It has no
// threads, clock or network. The caller runs changes in a transaction, calls Schedule
// when that is wanted, then carries out TakeEffects. After a failed transaction it calls Load.
class Cluster {
 public:
  struct NodeState {
    v1::NodeRecord record;
    // Names the stream that speaks for the node; 0 while there is none.
    int64_t session = 0;
    absl::Time last_heard = absl::InfiniteFuture();
    // Its stream has ended, as against one that it has not yet opened to this server.
    bool closed = false;
  };

  Cluster(Store& store, ClusterOptions options) : store_(store), options_(std::move(options)) {}

  void Load(absl::Time now);
  Effects TakeEffects() { return std::exchange(effects_, {}); }
  Store& store() { return store_; }

  // Jobs (cluster.cc). `new_id` is called until it gives one that is unused.
  absl::StatusOr<v1::Job> Create(const v1::CreateJobRequest& request, const v1::Token& owner,
                                 const std::function<std::string()>& new_id, absl::Time now);
  // `request` has the fork's spec. `step` is the parent's newest unless it is given.
  absl::StatusOr<v1::Job> Fork(const std::string& parent, std::optional<int> step,
                               const v1::CreateJobRequest& request, const v1::Token& owner,
                               const std::function<std::string()>& new_id, absl::Time now);
  absl::StatusOr<v1::Job> Change(const std::string& id, absl::Time now,
                                 const std::function<absl::Status(JobEdit&)>& change);
  // Erases a job whose files have been dropped.
  void Forget(const std::string& id);
  // Has the job's folder cleaned up.
  void Tidy(const std::string& id) { effects_.untidy_jobs.insert(id); }
  // Takes in a search of the job's folder.
  void Reconcile(const std::string& id, const Findings& findings, absl::Time now);
  // Call a few times a second.
  void Tick(absl::Time now);
  // The clock has been set forward by `step`, which must bring no deadline nearer or put it off.
  void ShiftDeadlines(absl::Duration step);
  const Storage& storage() const { return options_.storage; }
  // Those that have not stopped, or did so lately.
  const std::map<std::string, v1::JobRecord>& jobs() const { return jobs_; }

  // Sweeps (sweeps.cc). The request's `sweep` section is complete. Returns the sweep's id.
  absl::StatusOr<std::string> CreateSweep(
      const v1::CreateSweepRequest& request, const v1::Token& owner,
      const std::function<std::string(std::string_view kind)>& new_id, absl::Time now);
  void CancelSweep(const std::string& id, absl::Time now);

  // Exports (exports.cc).
  absl::StatusOr<v1::Export> CreateExport(const std::string& job, const v1::ExportOptions& options,
                                          const std::function<std::string()>& new_id,
                                          absl::Time now);
  // Its files go when the job is next tidied.
  void DeleteExport(const std::string& id);
  bool has_unended_exports() const;

  // Nodes (nodes.cc). Attach returns the new stream's session.
  absl::StatusOr<int64_t> Attach(const v1::Hello& hello, absl::Time now);
  // Reports that were applied before are passed over.
  absl::Status Receive(const std::string& node, int64_t session, const v1::AgentMessage& message,
                       absl::Time now);
  void Detach(const std::string& node, int64_t session, absl::Time now);
  absl::Status Drain(const v1::DrainNodeRequest& request, const std::string& user);
  absl::Status Undrain(const std::string& node);
  absl::Status ForgetNode(const std::string& node);
  v1::Orders OrdersFor(const std::string& node) const;
  // By name, with their states and use filled in.
  std::vector<v1::Node> Nodes(int64_t skip = 0,
                              int64_t limit = std::numeric_limits<int64_t>::max()) const;
  const std::map<std::string, NodeState>& nodes() const { return nodes_; }

  // Whether nodes see a submitter's files (probes.cc).
  void BeginProbe(v1::Probe probe);
  bool IsAnswered(const std::string& probe) const;
  // The paths that some node does not see, or has not said that it does. Nothing if no node could
  // be asked, but all that are known see the storage folder.
  std::optional<std::set<std::string>> EndProbe(const std::string& probe);

  // The queue (queue.cc). A pass looks at every job, so many changes may share one.
  bool wants_schedule() const { return wants_schedule_; }
  void Schedule(absl::Time now);

 private:
  struct Probing {
    v1::Probe probe;
    std::set<std::string> awaited_nodes = {};
    std::optional<std::set<std::string>> unseen = {};
  };

  JobEdit Open(v1::JobRecord& record, absl::Time now) {
    return {.record = record,
            .store = store_,
            .effects = effects_,
            .now = now,
            .is_remote = [this](const std::string& node) { return IsRemote(node); }};
  }
  bool IsRemote(const std::string& node) const;
  // Brings it into memory. Null if there is none.
  v1::JobRecord* Find(const std::string& id);
  // The job that an earlier call with the same request_id made, if any.
  absl::StatusOr<std::optional<v1::Job>> FindRepeat(const std::string& request_id,
                                                    const std::string& checksum,
                                                    const v1::Token& owner);
  absl::Status CheckRoomFor(int jobs) const;
  // `spec` is complete.
  v1::JobRecord& Add(v1::JobSpec spec, const v1::CreateJobRequest& request, const v1::Token& owner,
                     const std::function<std::string()>& new_id, absl::Time now);

  // Lets a job go, or fails it, by what has become of the one in its `after`.
  void Release(v1::JobRecord& record, absl::Time now);
  bool AwaitsTrunk(const v1::JobRecord& record) const;
  void AdvanceSweeps(absl::Time now);
  // These three return whether the sweep's record has changed.
  bool PlanBranches(v1::SweepRecord& sweep, absl::Time now);
  bool StartBranches(v1::SweepRecord& sweep, absl::Time now);
  bool EndRound(v1::SweepRecord& sweep, absl::Time now);
  void EndSweep(v1::SweepRecord& sweep, absl::Time now);
  // Opens the job, edits it and saves it.
  void Edit(v1::JobRecord& record, absl::Time now, const std::function<void(JobEdit&)>& change);

  // Gives those that wait to nodes, takes them from nodes that have gone, and expires the old.
  void AdvanceExports(absl::Time now);
  void PlaceExport(v1::ExportRecord& record);
  void EndExport(const std::string& node, const v1::ExportResult& result, absl::Time now);
  // Null if it makes none.
  const v1::ExportTask* ExportOn(const std::string& node) const;

  void LoseTasksOf(const std::string& node, const std::string& detail, bool cut_off,
                   absl::Time now);
  // A closed stream is a death if the job's other nodes have lost touch with that one too.
  void LoseClearlyDead(v1::JobRecord& record, absl::Time now);
  // Says so if the task has ended after the notice of a node that is leaving had run out.
  void NoteLateHandOver(v1::JobRecord& record, const Running& ended, absl::Time now);
  void TakeAnswer(const std::string& node, const v1::Probe& answer);
  // Counts the faults that the job has just blamed on nodes.
  void CountFaults(v1::JobRecord& record, absl::Time now);
  void SetAside(NodeState& node, const std::string& reason, v1::JobRecord& witness, absl::Time now);
  // By node: the devices of the ranks that run there.
  std::map<std::string_view, std::vector<std::string_view>> DevicesInUse() const;

  void SchedulePreparations(const std::vector<v1::JobRecord*>& queue, absl::Time now);
  void ScheduleAttempts(const std::vector<v1::JobRecord*>& queue, absl::Time now);
  void ApplyPlacement(v1::JobRecord& record, const Placement& placement, absl::Time now);
  void ClearNodes(v1::JobRecord& record, absl::Time now);
  void Explain(v1::JobRecord& record, const std::string& reason, absl::Time now);
  // A sentence on a node that is connected but takes no work; empty if there is none.
  std::string HeldNode() const;
  // Likewise, why some node's GPUs are not offered.
  std::string UnusableGpus() const;
  // The nodes that can take work.
  std::vector<Capacity> Capacities() const;
  std::vector<Holder> Holders(absl::Time now) const;

  Store& store_;
  ClusterOptions options_;
  std::map<std::string, v1::JobRecord> jobs_;
  // Those that have not ended.
  std::map<std::string, v1::SweepRecord> sweeps_;
  // Oldest first, less those that are deleted.
  std::vector<v1::ExportRecord> exports_;
  std::map<std::string, NodeState> nodes_;
  std::map<std::string, Probing> probes_;
  Effects effects_;
  bool wants_schedule_ = true;
  // Exact after each pass, and never too low.
  int active_jobs_ = 0;
  int64_t sessions_ = 0;
  absl::Time last_tick_ = absl::InfinitePast();
};

v1::Node::State StateOf(const Cluster::NodeState& node);
absl::Status NoSuchJob(const std::string& id);

inline constexpr size_t kMaxRequestIdBytes = 128;
// To recognise a repeated request by.
std::string ChecksumOf(const google::protobuf::Message& message);

}  // namespace ballast
