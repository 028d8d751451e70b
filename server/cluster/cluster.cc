#include "server/cluster/cluster.h"

#include <algorithm>

#include "common/base/units.h"
#include "common/job/spec.h"
#include "common/storage/checksum.h"
#include "google/protobuf/text_format.h"
#include "server/job/reconcile.h"
#include "server/job/requests.h"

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
  wants_schedule_ = true;
  active_jobs_ = 0;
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

absl::StatusOr<v1::Job> Cluster::Create(const v1::CreateJobRequest& request, const v1::Token& owner,
                                        const std::function<std::string()>& new_id,
                                        absl::Time now) {
  if (request.request_id().size() > kMaxRequestIdBytes) {
    return Invalid("request_id is longer than ", kMaxRequestIdBytes, " bytes.");
  }
  v1::JobSpec spec = request.spec();
  RETURN_IF_ERROR(CompleteSpec(spec));
  const std::string checksum = ChecksumOf(request.spec());
  if (const std::optional<v1::JobRecord> earlier = store_.FindRequest(request.request_id())) {
    if (earlier->request_checksum() == checksum && earlier->job().user() == owner.user())
      return earlier->job();
    return absl::AlreadyExistsError(absl::StrCat("request_id was used for ", earlier->job().id(),
                                                 ", with another spec or user."));
  }
  if (active_jobs_ >= options_.max_queued_jobs) {
    return absl::ResourceExhaustedError(
        absl::StrCat("The server has ", options_.max_queued_jobs,
                     " unfinished jobs, which is its limit. Try again later."));
  }
  ++active_jobs_;
  std::string id = new_id();
  while (store_.FindJob(id)) id = new_id();

  v1::JobRecord& record = jobs_[id];
  record.set_request_checksum(checksum);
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
  return job;
}

absl::StatusOr<v1::Job> Cluster::Change(const std::string& id, absl::Time now,
                                        const std::function<absl::Status(JobEdit&)>& change) {
  if (!jobs_.contains(id)) {
    std::optional<v1::JobRecord> stored = store_.FindJob(id);
    if (!stored) return NoSuchJob(id);
    jobs_[id] = *std::move(stored);
  }
  v1::JobRecord& record = jobs_[id];
  JobEdit edit = Open(record, now);
  RETURN_IF_ERROR(change(edit));
  edit.Save();
  wants_schedule_ = true;
  return record.job();
}

void Cluster::Forget(const std::string& id) {
  store_.DeleteJob(id);
  jobs_.erase(id);
  effects_.changed_jobs.insert(id);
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
    return IsStopped(job.state()) && now - FromProto(stopped) >= kLinger;
  });
  for (const auto& [id, record] : jobs_) {
    if (WantsSearch(record)) effects_.unsearched_jobs.insert(id);
  }
  wants_schedule_ = true;  // Back-offs end, and the like.
}

}  // namespace ballast
