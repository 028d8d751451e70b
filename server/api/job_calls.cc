// CoordinatorService: the calls that make, change and delete jobs.
#include "common/job/spec.h"
#include "common/job_file/job_file.h"
#include "common/remote/s3_store.h"
#include "server/api/coordinator_service.h"
#include "server/api/pages.h"
#include "server/job/requests.h"

namespace ballast {
namespace {

// Of a fork or a resume.
template <typename Request>
absl::StatusOr<v1::JobSpec> SpecAfter(const Request& request, const v1::Job& job) {
  v1::ParseJobRequest changes;
  *changes.mutable_base() = request.has_spec() ? request.spec() : job.spec();
  *changes.mutable_overrides() = request.overrides();
  ASSIGN_OR_RETURN(const v1::ParseJobResponse parsed, ParseWithinLimit(changes));
  return parsed.spec();
}

}  // namespace

absl::StatusOr<v1::ParseJobResponse> ParseWithinLimit(const v1::ParseJobRequest& request) {
  if (request.ByteSizeLong() > 4 * kMaxSpecBytes)
    return Invalid("The spec is larger than the limit of ", FormatBytes(kMaxSpecBytes), ".");
  return ParseJob(request);
}

absl::Status CoordinatorService::CheckAllowed(const v1::Token& caller,
                                              const v1::JobSpec& spec) const {
  for (const std::string& url : spec.notify()) RETURN_IF_ERROR(reporting_.CheckWebhook(url));
  return CheckLimits(caller, spec);
}

absl::Status CoordinatorService::CheckInputs(const v1::Environment& environment,
                                             const Uploads& uploads) {
  if (environment.ByteSizeLong() > 1 << 20)
    return Invalid("The environment is larger than the limit of 1 MiB.");
  return core_.uploads().CheckWhole(uploads);
}

absl::Status CoordinatorService::Refer(const std::string& job, const Uploads& uploads) {
  for (const v1::Upload& upload : uploads)
    RETURN_IF_ERROR(core_.uploads().Refer(job, upload.tree()));
  return absl::OkStatus();
}

std::string CoordinatorService::NewId(std::string_view kind) {
  return absl::StrCat(kind, "-", RandomHex(4));
}

absl::Status CoordinatorService::Change(const v1::Token& caller, const std::string& id,
                                        v1::Job* job,
                                        const std::function<absl::Status(JobEdit&)>& change) {
  core_.NoteClientCall();
  const auto if_allowed = [&](JobEdit& edit) {
    RETURN_IF_ERROR(CheckOwner(caller, edit.job));
    return change(edit);
  };
  return core_.Write([&](Cluster& cluster, absl::Time now) -> absl::Status {
    ASSIGN_OR_RETURN(const std::string resolved, cluster.store().ResolveJob(id));
    ASSIGN_OR_RETURN(*job, cluster.Change(resolved, now, if_allowed));
    return absl::OkStatus();
  });
}

absl::Status CoordinatorService::CreateJob(const v1::Token& caller,
                                           const v1::CreateJobRequest& request, v1::Job& response) {
  core_.NoteClientCall();
  RETURN_IF_ERROR(CheckAllowed(caller, request.spec()));
  RETURN_IF_ERROR(CheckInputs(request.environment(), request.uploads()));
  RETURN_IF_ERROR(core_.Write([&](Cluster& cluster, absl::Time now) -> absl::Status {
    ASSIGN_OR_RETURN(response, cluster.Create(request, caller, std::bind_front(NewId, "job"), now));
    return absl::OkStatus();
  }));
  return Refer(response.id(), request.uploads());
}

absl::Status CoordinatorService::ForkJob(const v1::Token& caller, const v1::ForkJobRequest& request,
                                         v1::Job& response) {
  ASSIGN_OR_RETURN(v1::JobRecord parent, ReadRecord(core_, request.id()));
  HideSecrets(caller, *parent.mutable_job());
  v1::CreateJobRequest fork;
  v1::JobSpec& spec = *fork.mutable_spec();
  ASSIGN_OR_RETURN(spec, SpecAfter(request, parent.job()));
  // Another user's webhooks are not the caller's to use.
  google::protobuf::erase(*spec.mutable_notify(), std::string(kHidden));
  fork.set_request_id(request.request_id());
  if (request.has_environment()) *fork.mutable_environment() = request.environment();
  *fork.mutable_uploads() = request.uploads();
  RETURN_IF_ERROR(CheckAllowed(caller, spec));
  RETURN_IF_ERROR(CheckInputs(fork.environment(), fork.uploads()));
  const std::optional<int> step = request.has_step() ? std::optional(request.step()) : std::nullopt;
  RETURN_IF_ERROR(core_.Write([&](Cluster& cluster, absl::Time now) -> absl::Status {
    ASSIGN_OR_RETURN(response, cluster.Fork(parent.job().id(), step, fork, caller,
                                            std::bind_front(NewId, "job"), now));
    return absl::OkStatus();
  }));
  return Refer(response.id(), fork.uploads());
}

absl::Status CoordinatorService::LabelJob(const v1::Token& caller,
                                          const v1::LabelJobRequest& request, v1::Job& response) {
  return Change(caller, request.id(), &response,
                [&](JobEdit& edit) { return ballast::LabelJob(edit, request); });
}

grpc::Status CoordinatorService::ParseJob(Context* context, const v1::ParseJobRequest* request,
                                          v1::ParseJobResponse* response) {
  return Serve(*context, Right::kSubmit, [&](const v1::Token& /*caller*/) -> absl::Status {
    ASSIGN_OR_RETURN(*response, ParseWithinLimit(*request));
    return absl::OkStatus();
  });
}

absl::Status CoordinatorService::PauseJob(const v1::Token& caller,
                                          const v1::PauseJobRequest& request, v1::Job& response) {
  return Change(caller, request.id(), &response, ballast::PauseJob);
}

absl::Status CoordinatorService::ResumeJob(const v1::Token& caller,
                                           const v1::ResumeJobRequest& request, v1::Job& response) {
  ASSIGN_OR_RETURN(const v1::JobRecord before, ReadRecord(core_, request.id()));
  const std::string& id = before.job().id();
  RETURN_IF_ERROR(CheckOwner(caller, before.job()));
  RETURN_IF_ERROR(CheckInputs(request.environment(), request.uploads()));
  RETURN_IF_ERROR(Refer(id, request.uploads()));
  if (IsStopped(before.job().state())) RETURN_IF_ERROR(core_.Write(core_.SearchFolder(id)));
  v1::ResumeJobRequest whole = request;
  for (const std::string& assignment : request.overrides())
    whole.add_set_fields(FieldOf(assignment));
  if (!request.overrides().empty()) {
    ASSIGN_OR_RETURN(*whole.mutable_spec(), SpecAfter(request, before.job()));
  }
  return Change(caller, id, &response, [&](JobEdit& edit) {
    RETURN_IF_ERROR(CheckAllowed(caller, whole.has_spec() ? whole.spec() : edit.job.spec()));
    RETURN_IF_ERROR(ballast::ResumeJob(edit, whole));
    if (caller.user() == edit.job.user()) edit.record.set_max_slots(caller.max_slots());
    return absl::OkStatus();
  });
}

absl::Status CoordinatorService::CancelJob(const v1::Token& caller,
                                           const v1::CancelJobRequest& request, v1::Job& response) {
  return Change(caller, request.id(), &response, ballast::CancelJob);
}

// Rows first, then files, then the job itself: after a crash at any point it can be repeated.
grpc::Status CoordinatorService::DeleteJob(Context* context, const v1::DeleteJobRequest* request,
                                           google::protobuf::Empty* /*response*/) {
  return Serve(*context, Right::kSubmit, [&](const v1::Token& caller) -> absl::Status {
    v1::Job job;
    RETURN_IF_ERROR(Change(caller, request->id(), &job, ballast::DropFiles));
    RETURN_IF_ERROR(core_.DeleteFolder(job.id(), job.folder()));
    if (request->files_only()) return absl::OkStatus();
    // A long job's rows go in pieces, so that other writes need not wait for them all.
    constexpr int kStepsAtOnce = 20'000;
    for (int left = job.step() - kStepsAtOnce; left > 0; left -= kStepsAtOnce) {
      RETURN_IF_ERROR(core_.Write([&](Cluster& cluster, absl::Time /*now*/) {
        cluster.store().DeleteStepsAfter(job.id(), left);
        return absl::OkStatus();
      }));
    }
    return core_.Write([&](Cluster& cluster, absl::Time /*now*/) {
      cluster.Forget(job.id());
      return absl::OkStatus();
    });
  });
}

}  // namespace ballast
