#pragma once

#include <mutex>
#include <string>

#include "ballast/v1/coordinator.grpc.pb.h"
#include "server/core/core.h"

namespace ballast {

// The public API; coordinator.proto describes each call.
class CoordinatorService final : public v1::Coordinator::Service {
 public:
  // Jobs belong to `user`, the owner of the one token.
  CoordinatorService(Core& core, std::string user) : core_(core), user_(std::move(user)) {}

  // The addresses are known only once the server has started.
  void Describe(const v1::Server& description);

  using Context = grpc::ServerContext;
  grpc::Status CreateJob(Context* context, const v1::CreateJobRequest* request,
                         v1::Job* job) override;
  grpc::Status GetJob(Context* context, const v1::GetJobRequest* request, v1::Job* job) override;
  grpc::Status ListJobs(Context* context, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* response) override;
  grpc::Status WatchJob(Context* context, const v1::WatchJobRequest* request,
                        grpc::ServerWriter<v1::WatchJobResponse>* stream) override;
  grpc::Status PauseJob(Context* context, const v1::PauseJobRequest* request,
                        v1::Job* job) override;
  grpc::Status ResumeJob(Context* context, const v1::ResumeJobRequest* request,
                         v1::Job* job) override;
  grpc::Status CancelJob(Context* context, const v1::CancelJobRequest* request,
                         v1::Job* job) override;
  grpc::Status ListSteps(Context* context, const v1::ListRecordsRequest* request,
                         v1::ListStepsResponse* response) override;
  grpc::Status ListEvents(Context* context, const v1::ListRecordsRequest* request,
                          v1::ListEventsResponse* response) override;
  grpc::Status ListCheckpoints(Context* context, const v1::ListRecordsRequest* request,
                               v1::ListCheckpointsResponse* response) override;
  grpc::Status ReadLog(Context* context, const v1::ReadLogRequest* request,
                       v1::ReadLogResponse* response) override;
  grpc::Status ListNodes(Context* context, const v1::ListNodesRequest* request,
                         v1::ListNodesResponse* response) override;
  grpc::Status GetServer(Context* context, const v1::GetServerRequest* request,
                         v1::Server* server) override;

 private:
  grpc::Status Change(const std::string& id, v1::Job* job,
                      const std::function<absl::Status(Lifecycle&)>& change);
  absl::Status ReadJob(const std::string& id,
                       const std::function<absl::Status(Store&, const v1::JobRecord&)>& query);

  Core& core_;
  std::string user_;
  std::mutex mutex_;
  v1::Server description_;
};

}  // namespace ballast
