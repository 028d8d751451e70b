// CoordinatorService: the calls for sweeps.
#include "common/job_file/sweep.h"
#include "server/api/coordinator_service.h"
#include "server/api/pages.h"

namespace ballast {

absl::Status CoordinatorService::CreateSweep(const v1::Token& caller,
                                             const v1::CreateSweepRequest& request,
                                             v1::Sweep& response) {
  core_.NoteClientCall();
  v1::CreateSweepRequest complete = request;
  RETURN_IF_ERROR(CompleteSweep(*complete.mutable_spec()->mutable_sweep()));
  if (request.trials().empty() || request.trials_size() > kMostTrials) {
    return Invalid("A sweep has from 1 to ", kMostTrials,
                   " trials. ParseJob makes them from its spec.");
  }
  for (const std::string& url : request.spec().notify())
    RETURN_IF_ERROR(reporting_.CheckWebhook(url));
  for (const auto& trial : request.trials()) RETURN_IF_ERROR(CheckAllowed(caller, trial.spec()));
  RETURN_IF_ERROR(CheckInputs(request.environment(), request.uploads()));
  v1::GetSweepRequest made;
  RETURN_IF_ERROR(core_.Write([&](Cluster& cluster, absl::Time now) -> absl::Status {
    ASSIGN_OR_RETURN(*made.mutable_id(), cluster.CreateSweep(complete, caller, NewId, now));
    return absl::OkStatus();
  }));
  RETURN_IF_ERROR(ReadSweep(core_, made, response));
  for (const v1::Sweep::Trial& trial : response.trials())
    RETURN_IF_ERROR(Refer(trial.job_id(), request.uploads()));
  return absl::OkStatus();
}

grpc::Status CoordinatorService::GetSweep(Context* context, const v1::GetSweepRequest* request,
                                          v1::Sweep* response) {
  return Serve(*context, Right::kRead,
               [&](const v1::Token&) { return ReadSweep(core_, *request, *response); });
}

grpc::Status CoordinatorService::ListSweeps(Context* context, const v1::ListSweepsRequest* request,
                                            v1::ListSweepsResponse* response) {
  return Serve(*context, Right::kRead,
               [&](const v1::Token&) { return PageOfSweeps(core_, *request, *response); });
}

absl::Status CoordinatorService::CancelSweep(const v1::Token& caller,
                                             const v1::CancelSweepRequest& request,
                                             v1::Sweep& response) {
  v1::GetSweepRequest which;
  which.set_id(request.id());
  RETURN_IF_ERROR(ReadSweep(core_, which, response));
  RETURN_IF_ERROR(CheckOwner(caller, response));
  which.set_id(response.id());
  RETURN_IF_ERROR(core_.Write([&](Cluster& cluster, absl::Time now) {
    cluster.CancelSweep(which.id(), now);
    return absl::OkStatus();
  }));
  return ReadSweep(core_, which, response);
}

}  // namespace ballast
