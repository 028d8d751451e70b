#include "server/cluster/cluster.h"

#include <algorithm>

#include "common/base/proto_json.h"
#include "common/base/units.h"
#include "common/job/spec.h"
#include "common/storage/checksum.h"
#include "google/protobuf/text_format.h"
#include "server/job/forks.h"
#include "server/job/reconcile.h"
#include "server/job/requests.h"

namespace ballast {
// The text form sorts map keys, which the binary form does not.
std::string ChecksumOf(const google::protobuf::Message& message) {
  std::string text;
  std::ignore = google::protobuf::TextFormat::PrintToString(message, &text);
  return Checksum(text);
}

absl::Status NoSuchJob(const std::string& id) {
  return absl::NotFoundError(
      absl::StrCat("There is no job \"", id, "\". `ballast jobs` lists them."));
}

void Cluster::Load(absl::Time now) {
  store_.UpgradeJobs();
  // Read first, so that a failure here leaves what we had.
  const std::vector<v1::SweepRecord> sweeps = store_.UnendedSweeps();
  const std::vector<std::string> in_loans = store_.JobsInLoans();
  std::vector<v1::JobRecord> jobs = store_.RecentJobs(now - kLinger);
  std::vector<v1::NodeRecord> nodes = store_.ListNodes();
  std::vector<v1::ExportRecord> exports = store_.AllExports();
  effects_ = {};
  wants_schedule_ = true;
  active_jobs_ = 0;
  effects_.untidy_jobs.insert(in_loans.begin(), in_loans.end());
  exports_.clear();
  for (v1::ExportRecord& record : exports) {
    Tidy(record.summary().job_id());
    if (!record.deleted()) exports_.push_back(std::move(record));
  }
  sweeps_.clear();
  for (const v1::SweepRecord& record : sweeps) sweeps_[record.sweep().id()] = record;
  jobs_.clear();
  for (v1::JobRecord& record : jobs) {
    const std::string id = record.job().id();
    effects_.untidy_jobs.insert(id);
    const bool active = !IsStopped(record.job().state());
    active_jobs_ += active ? 1 : 0;
    // This database may be an older copy, and a node that was cut off since cannot tell. A job that
    // runs is searched when its task ends.
    if (active) record.set_unsearched(true);
    if (WantsSearch(record)) effects_.unsearched_jobs.insert(id);
    jobs_[id] = std::move(record);
  }
  // Agents attach again, and replay what the database lacks.
  for (auto& [name, node] : nodes_) {
    node = {.record = {}, .last_heard = node.last_heard};
    node.record.mutable_node()->set_name(name);
  }
  for (v1::NodeRecord& record : nodes) {
    const std::string name = record.node().name();
    nodes_[name].record = std::move(record);
  }
}

absl::StatusOr<std::optional<v1::Job>> Cluster::FindRepeat(const std::string& request_id,
                                                           const std::string& checksum,
                                                           const v1::Token& owner) {
  if (request_id.size() > kMaxRequestIdBytes)
    return Invalid("request_id is longer than ", kMaxRequestIdBytes, " bytes.");
  const std::optional<v1::JobRecord> earlier = store_.FindRequest(request_id);
  if (!earlier) return std::nullopt;
  if (earlier->request_checksum() == checksum && earlier->job().user() == owner.user())
    return earlier->job();
  return absl::AlreadyExistsError(absl::StrCat("request_id was used for ", earlier->job().id(),
                                               ", with another spec or user."));
}

absl::Status Cluster::CheckRoomFor(int jobs) const {
  if (active_jobs_ + jobs <= options_.max_queued_jobs) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("The server takes ", options_.max_queued_jobs,
                   " unfinished jobs, which is its limit. Try again later."));
}

v1::JobRecord& Cluster::Add(v1::JobSpec spec, const v1::CreateJobRequest& request,
                            const v1::Token& owner, const std::function<std::string()>& new_id,
                            absl::Time now) {
  ++active_jobs_;
  std::string id = new_id();
  while (store_.FindJob(id)) id = new_id();
  v1::JobRecord& record = jobs_[id];
  record.set_request_checksum(ChecksumOf(request.spec()));
  v1::Job& job = *record.mutable_job();
  job.set_id(id);
  job.set_name(spec.name());
  job.set_user(owner.user());
  record.set_max_slots(owner.max_slots());
  job.set_folder(options_.storage.folder / id);
  *job.mutable_spec() = std::move(spec);
  JobEdit edit = Open(record, now);
  if (request.has_environment()) TakeEnvironment(edit, request.environment());
  TakeUploads(edit, request.uploads());
  SubmitJob(edit);
  store_.InsertJob(record, request.request_id());
  wants_schedule_ = true;
  return record;
}

absl::StatusOr<v1::Job> Cluster::Create(const v1::CreateJobRequest& request, const v1::Token& owner,
                                        const std::function<std::string()>& new_id,
                                        absl::Time now) {
  v1::JobSpec spec = request.spec();
  RETURN_IF_ERROR(CompleteSpec(spec));
  ASSIGN_OR_RETURN(const std::optional<v1::Job> earlier,
                   FindRepeat(request.request_id(), ChecksumOf(request.spec()), owner));
  if (earlier) return *earlier;
  RETURN_IF_ERROR(ResolveAfter(store_, spec));
  RETURN_IF_ERROR(CheckRoomFor(1));
  return Add(std::move(spec), request, owner, new_id, now).job();
}

absl::StatusOr<v1::Job> Cluster::Fork(const std::string& parent, std::optional<int> step,
                                      const v1::CreateJobRequest& request, const v1::Token& owner,
                                      const std::function<std::string()>& new_id, absl::Time now) {
  v1::JobSpec spec = request.spec();
  RETURN_IF_ERROR(CompleteSpec(spec));
  const std::string checksum =
      absl::StrCat(ChecksumOf(request.spec()), " ", parent, " ", step.value_or(-1));
  ASSIGN_OR_RETURN(const std::optional<v1::Job> earlier,
                   FindRepeat(request.request_id(), checksum, owner));
  if (earlier) return *earlier;
  const v1::JobRecord* other = Find(parent);
  if (other == nullptr) return NoSuchJob(parent);
  const int at = step.value_or(other->job().step());
  RETURN_IF_ERROR(CheckFork(store_, *other, at, spec));
  if (spec.after() != other->job().spec().after())
    return Invalid("after cannot be set on a fork, which starts at once.");
  RETURN_IF_ERROR(CheckRoomFor(1));
  if (spec.name() == other->job().name()) {
    // So that the parent's name stays its own.
    const std::string stem = absl::StrCat(AsUtf8(spec.name().substr(0, 180)), "-fork");
    spec.set_name(stem);
    for (int number = 2; !absl::IsNotFound(store_.ResolveJob(spec.name()).status()); ++number)
      spec.set_name(absl::StrCat(stem, "-", number));
  }
  v1::JobRecord& record = Add(std::move(spec), request, owner, new_id, now);
  record.set_request_checksum(checksum);
  Edit(record, now, [&](JobEdit& edit) {
    *edit.record.mutable_uploads() = other->uploads();
    TakeUploads(edit, request.uploads());
    if (!request.has_environment() && other->has_environment() &&
        other->job().user() == owner.user()) {
      *edit.record.mutable_environment() = other->environment();
    }
    ballast::Fork(edit, *other, at);
  });
  return record.job();
}

v1::JobRecord* Cluster::Find(const std::string& id) {
  if (const auto found = jobs_.find(id); found != jobs_.end()) return &found->second;
  std::optional<v1::JobRecord> stored = store_.FindJob(id);
  return stored ? &(jobs_[id] = *std::move(stored)) : nullptr;
}

void Cluster::Release(v1::JobRecord& record, absl::Time now) {
  const v1::JobSpec& spec = record.job().spec();
  if (!spec.has_after()) return Edit(record, now, [](JobEdit& edit) { StartAfter(edit, {}); });
  const v1::JobRecord* awaited = Find(spec.after());
  const Transition next = AfterWaitingFor(awaited, spec);
  if (next.state == v1::Job::QUEUED) return Explain(record, next.reason, now);
  Edit(record, now, [&](JobEdit& edit) {
    next.state == v1::Job::FAILED ? edit.Enter(next) : StartAfter(edit, *awaited);
  });
}

absl::StatusOr<v1::Job> Cluster::Change(const std::string& id, absl::Time now,
                                        const std::function<absl::Status(JobEdit&)>& change) {
  v1::JobRecord* found = Find(id);
  if (found == nullptr) return NoSuchJob(id);
  v1::JobRecord& record = *found;
  JobEdit edit = Open(record, now);
  RETURN_IF_ERROR(change(edit));
  edit.Save();
  if (!record.closed_reason().empty()) {
    for (const v1::ExportRecord& each : store_.ExportsOf(id)) DeleteExport(each.summary().id());
  }
  wants_schedule_ = true;
  return record.job();
}

void Cluster::Forget(const std::string& id) {
  const std::optional<v1::SweepRecord> sweep =
      store_.FindSweep(store_.FindJob(id).value_or(v1::JobRecord()).job().sweep());
  store_.DeleteJob(id);
  jobs_.erase(id);
  effects_.changed_jobs.insert(id);
  const auto exists = [&](const v1::Sweep::Trial& trial) {
    return store_.ResolveJob(trial.job_id()).ok();
  };
  if (sweep && std::ranges::none_of(sweep->sweep().trials(), exists)) {
    store_.DeleteSweep(sweep->sweep().id());
    sweeps_.erase(sweep->sweep().id());
  }
}

void Cluster::Reconcile(const std::string& id, const Findings& findings, absl::Time now) {
  // A server that started while its storage was not mounted has marked the empty mount point.
  if (!findings.storage_id.empty() && findings.storage_id != options_.storage.id) {
    options_.storage.id = findings.storage_id;
    for (const auto& [name, node] : nodes_) effects_.nodes_with_new_orders.insert(name);
  }
  // Waiting costs no write, and the next search comes with the next tick.
  const auto job = jobs_.find(id);
  if (!findings.readable.ok() && job != jobs_.end() && job->second.awaits_storage()) return;
  Change(id, now, [&](JobEdit& edit) {
    ballast::Reconcile(edit, findings);
    return absl::OkStatus();
  }).IgnoreError();
}

void Cluster::ShiftDeadlines(absl::Duration step) {
  const auto shift = [&](google::protobuf::Timestamp& time) {
    time = ToProto(FromProto(time) + step);
  };
  last_tick_ += step;
  for (auto& [name, node] : nodes_) node.last_heard += step;
  for (auto& [id, record] : jobs_) {
    if (record.has_not_before()) shift(*record.mutable_not_before());
    if (record.running().has_no_yield_before()) {
      shift(*record.mutable_running()->mutable_no_yield_before());
    }
  }
}

void Cluster::Edit(v1::JobRecord& record, absl::Time now,
                   const std::function<void(JobEdit&)>& change) {
  JobEdit edit = Open(record, now);
  change(edit);
  edit.Save();
}

void Cluster::Tick(absl::Time now) {
  const absl::Duration timeout = options_.node_timeout;
  // A server that has just started, or was itself held up, gives agents time to speak.
  const bool was_away = now - std::exchange(last_tick_, now) > timeout / 4;
  for (auto& [name, node] : nodes_) {
    if (was_away) node.last_heard = now;
    if (now - node.last_heard <= timeout) continue;
    node.session = 0;
    node.last_heard = absl::InfiniteFuture();
    effects_.heard_nodes.insert(name);  // So that its stream is closed.
    LoseTasksOf(name, absl::StrCat(name, " was silent for ", FormatSpan(timeout), "."),
                /*cut_off=*/true, now);
  }
  std::erase_if(jobs_, [&](const auto& entry) {
    const v1::JobRecord& record = entry.second;
    const v1::Job& job = record.job();
    const auto& stopped = job.has_end_time() ? job.end_time() : record.stop_time();
    return IsStopped(job.state()) && now - FromProto(stopped) >= kLinger &&
           !sweeps_.contains(job.sweep());
  });
  for (const auto& [id, record] : jobs_) {
    if (WantsSearch(record)) effects_.unsearched_jobs.insert(id);
  }
  wants_schedule_ = true;  // Back-offs end, and the like.
}

}  // namespace ballast
