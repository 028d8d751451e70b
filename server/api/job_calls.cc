// CoordinatorService: the calls that make, change and delete jobs.
#include "common/job/spec.h"
#include "common/job_file/job_file.h"
#include "common/remote/s3_store.h"
#include "server/api/coordinator_service.h"
#include "server/api/pages.h"
#include "server/job/requests.h"

namespace ballast {
namespace {

absl::Status CheckEnvironment(const v1::Environment& environment) {
  if (environment.ByteSizeLong() <= 1 << 20) return absl::OkStatus();
  return Invalid("The environment is larger than the limit of 1 MiB.");
}

// After a failure the call can be repeated, since it has a request_id.
absl::Status Refer(Core& core, const std::string& job, const Uploads& uploads) {
  for (const v1::Upload& upload : uploads)
    RETURN_IF_ERROR(core.uploads().Refer(job, upload.tree()));
  return absl::OkStatus();
}

}  // namespace

absl::Status CoordinatorService::Change(const v1::Token& caller, const std::string& id,
                                        v1::Job* job,
                                        const std::function<absl::Status(JobEdit&)>& change) {
  core_.NoteClientCall();
  const auto if_allowed = [&](JobEdit& edit) {
    RETURN_IF_ERROR(CheckOwner(caller, edit.job));
    return change(edit);
  };
  return core_.Write([&](Cluster& cluster, absl::Time now) -> absl::Status {
    ASSIGN_OR_RETURN(*job, cluster.Change(id, now, if_allowed));
    return absl::OkStatus();
  });
}

grpc::Status CoordinatorService::CreateJob(Context* context, const v1::CreateJobRequest* request,
                                           v1::Job* response) {
  return Serve(*context, Right::kSubmit, [&](const v1::Token& caller) -> absl::Status {
    core_.NoteClientCall();
    RETURN_IF_ERROR(CheckLimits(caller, request->spec()));
    RETURN_IF_ERROR(CheckEnvironment(request->environment()));
    const auto new_id = [] { return "job-" + RandomHex(4); };
    RETURN_IF_ERROR(core_.uploads().CheckWhole(request->uploads()));
    RETURN_IF_ERROR(core_.Write([&](Cluster& cluster, absl::Time now) -> absl::Status {
      ASSIGN_OR_RETURN(*response, cluster.Create(*request, caller, new_id, now));
      return absl::OkStatus();
    }));
    return Refer(core_, response->id(), request->uploads());
  });
}

grpc::Status CoordinatorService::ParseJob(Context* context, const v1::ParseJobRequest* request,
                                          v1::ParseJobResponse* response) {
  return Serve(*context, Right::kSubmit, [&](const v1::Token& /*caller*/) -> absl::Status {
    if (request->ByteSizeLong() > 4 * kMaxSpecBytes) {
      return Invalid("The spec is larger than the limit of ", FormatBytes(kMaxSpecBytes), ".");
    }
    ASSIGN_OR_RETURN(*response, ballast::ParseJob(*request));
    return absl::OkStatus();
  });
}

grpc::Status CoordinatorService::PauseJob(Context* context, const v1::PauseJobRequest* request,
                                          v1::Job* response) {
  return Serve(*context, Right::kSubmit, [&](const v1::Token& caller) -> absl::Status {
    return Change(caller, request->id(), response, ballast::PauseJob);
  });
}

grpc::Status CoordinatorService::ResumeJob(Context* context, const v1::ResumeJobRequest* request,
                                           v1::Job* response) {
  return Serve(*context, Right::kSubmit, [&](const v1::Token& caller) -> absl::Status {
    RETURN_IF_ERROR(CheckEnvironment(request->environment()));
    ASSIGN_OR_RETURN(const v1::JobRecord before, ReadRecord(core_, request->id()));
    RETURN_IF_ERROR(CheckOwner(caller, before.job()));
    RETURN_IF_ERROR(core_.uploads().CheckWhole(request->uploads()));
    RETURN_IF_ERROR(Refer(core_, request->id(), request->uploads()));
    if (IsStopped(before.job().state())) {
      RETURN_IF_ERROR(core_.Write(core_.SearchFolder(request->id())));
    }
    return Change(caller, request->id(), response, [&](JobEdit& edit) {
      RETURN_IF_ERROR(CheckLimits(caller, request->has_spec() ? request->spec() : edit.job.spec()));
      RETURN_IF_ERROR(ballast::ResumeJob(edit, *request));
      if (caller.user() == edit.job.user()) edit.record.set_max_slots(caller.max_slots());
      return absl::OkStatus();
    });
  });
}

grpc::Status CoordinatorService::CancelJob(Context* context, const v1::CancelJobRequest* request,
                                           v1::Job* response) {
  return Serve(*context, Right::kSubmit, [&](const v1::Token& caller) -> absl::Status {
    return Change(caller, request->id(), response, ballast::CancelJob);
  });
}

// Rows first, then files, then the job itself: after a crash at any point it can be repeated.
grpc::Status CoordinatorService::DeleteJob(Context* context, const v1::DeleteJobRequest* request,
                                           google::protobuf::Empty* /*response*/) {
  return Serve(*context, Right::kSubmit, [&](const v1::Token& caller) -> absl::Status {
    v1::Job job;
    RETURN_IF_ERROR(Change(caller, request->id(), &job, ballast::DropFiles));
    absl::Status deleted = StoreOf(job.folder()).Delete(job.folder());
    deleted.Update(core_.uploads().Release(job.id()));
    if (!deleted.ok())
      return absl::InternalError(absl::StrCat("Cannot delete ", deleted.message(), "."));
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
