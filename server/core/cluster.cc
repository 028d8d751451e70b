#include "server/core/cluster.h"

#include <algorithm>

#include "common/checksum.h"
#include "common/job_folder.h"
#include "common/rpc.h"
#include "common/spec.h"
#include "common/units.h"
#include "google/protobuf/text_format.h"
#include "server/core/tasks.h"

namespace ballast {
namespace {

constexpr size_t kMaxRequestIdBytes = 128;

// The text form sorts map keys, which the binary form does not.
std::string ChecksumOf(const v1::JobSpec& spec) {
  std::string text;
  std::ignore = google::protobuf::TextFormat::PrintToString(spec, &text);
  return Checksum(text);
}

}  // namespace

absl::Status NoSuchJob(const std::string& id) {
  return absl::NotFoundError(
      absl::StrCat("There is no job \"", id, "\". `ballast jobs` lists them."));
}

void Cluster::Load(absl::Time now) {
  // Read first, so that a failure here leaves what we had.
  std::vector<v1::JobRecord> jobs = store_.RecentJobs(now - kLinger);
  std::vector<v1::NodeRecord> nodes = store_.ListNodes();
  effects_ = {};
  jobs_.clear();
  for (v1::JobRecord& record : jobs) {
    const std::string id = record.job().id();
    effects_.untidy_jobs.insert(id);
    jobs_[id] = std::move(record);
  }
  // Agents attach again, and replay what the database lacks.
  for (auto& [name, node] : nodes_) node = {.record = {}, .last_heard = node.last_heard};
  for (v1::NodeRecord& record : nodes) {
    const std::string name = record.node().name();
    nodes_[name].record = std::move(record);
  }
}

absl::StatusOr<v1::Job> Cluster::Create(const v1::CreateJobRequest& request,
                                        const std::string& user,
                                        const std::function<std::string()>& new_id,
                                        absl::Time now) {
  if (request.request_id().size() > kMaxRequestIdBytes) {
    return Invalid("request_id is longer than ", kMaxRequestIdBytes, " bytes.");
  }
  v1::JobSpec spec = request.spec();
  RETURN_IF_ERROR(CompleteSpec(spec));
  const std::string checksum = ChecksumOf(request.spec());
  if (const std::optional<v1::JobRecord> earlier = store_.FindRequest(request.request_id())) {
    if (earlier->request_checksum() == checksum) return earlier->job();
    return absl::AlreadyExistsError(
        absl::StrCat("request_id was used for ", earlier->job().id(), ", with another spec."));
  }
  std::string id = new_id();
  while (store_.FindJob(id)) id = new_id();

  v1::JobRecord& record = jobs_[id];
  record.set_request_checksum(checksum);
  v1::Job& job = *record.mutable_job();
  job.set_id(id);
  job.set_name(spec.name());
  job.set_user(user);
  job.set_folder(storage_ / id);
  *job.mutable_spec() = std::move(spec);
  Open(record, now).Submit();
  store_.InsertJob(record, request.request_id());
  Schedule(now);
  return job;
}

absl::StatusOr<v1::Job> Cluster::Change(const std::string& id, absl::Time now,
                                        const std::function<absl::Status(Lifecycle&)>& change) {
  if (!jobs_.contains(id)) {
    std::optional<v1::JobRecord> stored = store_.FindJob(id);
    if (!stored) return NoSuchJob(id);
    jobs_[id] = *std::move(stored);
  }
  v1::JobRecord& record = jobs_[id];
  Lifecycle lifecycle = Open(record, now);
  RETURN_IF_ERROR(change(lifecycle));
  lifecycle.Save();
  Schedule(now);
  return record.job();
}

absl::StatusOr<int64_t> Cluster::Attach(const v1::Hello& hello, absl::Time now) {
  if (hello.protocol_version() != kAgentProtocolVersion) {
    return absl::FailedPreconditionError(absl::StrCat("The agent speaks protocol ",
                                                      hello.protocol_version(), ", the server ",
                                                      kAgentProtocolVersion, "."));
  }
  const std::string& name = hello.node().name();
  if (name.empty() || hello.incarnation().empty()) return Invalid("An agent must name itself.");
  NodeState& node = nodes_[name];
  if (node.record.incarnation() != hello.incarnation()) {
    if (node.session != 0) {
      return absl::AlreadyExistsError(
          absl::StrCat("Another agent is connected as ", name, ". Give this one its own --name."));
    }
    LoseTasksOf(name, absl::StrCat("The agent of ", name, " died, and its ranks with it."), now);
    node.record.set_incarnation(hello.incarnation());
    node.record.set_applied_sequence(0);
  }
  *node.record.mutable_node() = hello.node();
  store_.PutNode(node.record);
  node.session = ++sessions_;
  node.leaving = hello.node().state() == v1::Node::LEAVING;
  node.last_heard = now;
  Schedule(now);
  return node.session;
}

absl::Status Cluster::Receive(const std::string& node, int64_t session,
                              const v1::AgentMessage& message, absl::Time now) {
  NodeState& state = nodes_.at(node);
  if (state.session != session) return absl::AbortedError("This stream has been superseded.");
  state.last_heard = now;
  state.leaving = state.leaving || message.leaving();
  if (message.reports().empty()) return absl::OkStatus();

  std::set<v1::JobRecord*> changed;
  bool freed = false;
  for (const v1::Report& report : message.reports()) {
    if (report.sequence() <= state.record.applied_sequence()) continue;
    state.record.set_applied_sequence(report.sequence());
    const auto job = jobs_.find(report.job_id());
    if (job == jobs_.end() || job->second.running().node() != node) continue;
    Open(job->second, now).Apply(report);
    changed.insert(&job->second);
    freed = freed || report.has_ended();
  }
  for (v1::JobRecord* record : changed) Open(*record, now).Save();
  store_.PutNode(state.record);
  if (freed) Schedule(now);
  return absl::OkStatus();
}

void Cluster::Detach(const std::string& node, int64_t session, absl::Time now) {
  if (nodes_.at(node).session != session) return;
  nodes_.at(node).session = 0;
  Schedule(now);
}

void Cluster::Tick(absl::Time now) {
  // A server that has just started, or was itself held up, gives agents time to speak.
  const bool was_away = now - std::exchange(last_tick_, now) > kNodeTimeout / 4;
  for (auto& [name, node] : nodes_) {
    if (was_away) node.last_heard = now;
    if (now - node.last_heard <= kNodeTimeout) continue;
    node.session = 0;
    node.last_heard = absl::InfiniteFuture();
    LoseTasksOf(name, absl::StrCat(name, " was silent for ", FormatSpan(kNodeTimeout), "."), now);
  }
  std::erase_if(jobs_, [&](const auto& entry) {
    const v1::Job& job = entry.second.job();
    return job.has_end_time() && now - FromProto(job.end_time()) >= kLinger;
  });
  Schedule(now);
}

void Cluster::LoseTasksOf(const std::string& node, const std::string& detail, absl::Time now) {
  for (auto& [id, record] : jobs_) {
    if (record.running().node() != node && SnapshotNode(record) != node) continue;
    Lifecycle lifecycle = Open(record, now);
    lifecycle.LoseNode(node, detail);
    lifecycle.Save();
  }
}

v1::Orders Cluster::OrdersFor(const std::string& node) const {
  v1::Orders orders;
  for (const auto& [id, record] : jobs_) {
    if (record.running().node() == node) {
      *orders.add_tasks() = TaskOf(record, CacheFolder(storage_));
    }
    if (SnapshotNode(record) == node) orders.add_keep_snapshots(id);
  }
  return orders;
}

}  // namespace ballast
