#pragma once

#include <mutex>
#include <string>

#include "ballast/v1/coordinator.grpc.pb.h"
#include "common/rpc/rpc.h"
#include "server/api/auth.h"
#include "server/report/reporter.h"

namespace ballast {

// ParseJob, which first refuses a request that is too large.
absl::StatusOr<v1::ParseJobResponse> ParseWithinLimit(const v1::ParseJobRequest& request);

// The public API; coordinator.proto describes each call.
class CoordinatorService final : public v1::Coordinator::Service {
 public:
  CoordinatorService(Core& core, Tokens& tokens, ReportOptions reporting)
      : core_(core), tokens_(tokens), reporting_(std::move(reporting)) {}

  // The addresses are known only once the server has started.
  void Describe(const v1::Server& description) {
    const std::scoped_lock lock(mutex_);
    description_ = description;
  }

  using Context = grpc::ServerContext;
  using Empty = google::protobuf::Empty;
  template <typename Request, typename Response>
  using Shared = absl::Status (CoordinatorService::*)(const v1::Token&, const Request&, Response&);

  // The calls that the web page shares, for a caller who has the right to submit. They are in
  // job_calls.cc, sweep_calls.cc and export_calls.cc.
  absl::Status CreateJob(const v1::Token& caller, const v1::CreateJobRequest& request,
                         v1::Job& response);
  absl::Status ForkJob(const v1::Token& caller, const v1::ForkJobRequest& request,
                       v1::Job& response);
  absl::Status LabelJob(const v1::Token& caller, const v1::LabelJobRequest& request,
                        v1::Job& response);
  absl::Status PauseJob(const v1::Token& caller, const v1::PauseJobRequest& request,
                        v1::Job& response);
  absl::Status ResumeJob(const v1::Token& caller, const v1::ResumeJobRequest& request,
                         v1::Job& response);
  absl::Status CancelJob(const v1::Token& caller, const v1::CancelJobRequest& request,
                         v1::Job& response);
  absl::Status CreateSweep(const v1::Token& caller, const v1::CreateSweepRequest& request,
                           v1::Sweep& response);
  absl::Status CancelSweep(const v1::Token& caller, const v1::CancelSweepRequest& request,
                           v1::Sweep& response);
  absl::Status CreateExport(const v1::Token& caller, const v1::CreateExportRequest& request,
                            v1::Export& response);
  absl::Status DeleteExport(const v1::Token& caller, const v1::DeleteExportRequest& request,
                            Empty& response);

  grpc::Status CreateJob(Context* context, const v1::CreateJobRequest* request,
                         v1::Job* response) override {
    return Share(*context, &CoordinatorService::CreateJob, *request, *response);
  }
  grpc::Status ForkJob(Context* context, const v1::ForkJobRequest* request,
                       v1::Job* response) override {
    return Share(*context, &CoordinatorService::ForkJob, *request, *response);
  }
  grpc::Status LabelJob(Context* context, const v1::LabelJobRequest* request,
                        v1::Job* response) override {
    return Share(*context, &CoordinatorService::LabelJob, *request, *response);
  }
  grpc::Status PauseJob(Context* context, const v1::PauseJobRequest* request,
                        v1::Job* response) override {
    return Share(*context, &CoordinatorService::PauseJob, *request, *response);
  }
  grpc::Status ResumeJob(Context* context, const v1::ResumeJobRequest* request,
                         v1::Job* response) override {
    return Share(*context, &CoordinatorService::ResumeJob, *request, *response);
  }
  grpc::Status CancelJob(Context* context, const v1::CancelJobRequest* request,
                         v1::Job* response) override {
    return Share(*context, &CoordinatorService::CancelJob, *request, *response);
  }
  grpc::Status CreateSweep(Context* context, const v1::CreateSweepRequest* request,
                           v1::Sweep* response) override {
    return Share(*context, &CoordinatorService::CreateSweep, *request, *response);
  }
  grpc::Status CancelSweep(Context* context, const v1::CancelSweepRequest* request,
                           v1::Sweep* response) override {
    return Share(*context, &CoordinatorService::CancelSweep, *request, *response);
  }
  grpc::Status CreateExport(Context* context, const v1::CreateExportRequest* request,
                            v1::Export* response) override {
    return Share(*context, &CoordinatorService::CreateExport, *request, *response);
  }
  grpc::Status DeleteExport(Context* context, const v1::DeleteExportRequest* request,
                            Empty* response) override {
    return Share(*context, &CoordinatorService::DeleteExport, *request, *response);
  }

  // job_calls.cc
  grpc::Status ParseJob(Context* context, const v1::ParseJobRequest* request,
                        v1::ParseJobResponse* response) override;
  grpc::Status DeleteJob(Context* context, const v1::DeleteJobRequest* request,
                         Empty* response) override;

  // reading_calls.cc
  grpc::Status GetJob(Context* context, const v1::GetJobRequest* request,
                      v1::Job* response) override;
  grpc::Status ListJobs(Context* context, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* response) override;
  grpc::Status WatchJob(Context* context, const v1::WatchJobRequest* request,
                        grpc::ServerWriter<v1::WatchJobResponse>* stream) override;
  grpc::Status ListSteps(Context* context, const v1::ListRecordsRequest* request,
                         v1::ListStepsResponse* response) override;
  grpc::Status ListEvents(Context* context, const v1::ListRecordsRequest* request,
                          v1::ListEventsResponse* response) override;
  grpc::Status ListCheckpoints(Context* context, const v1::ListRecordsRequest* request,
                               v1::ListCheckpointsResponse* response) override;
  grpc::Status ListEvaluations(Context* context, const v1::ListRecordsRequest* request,
                               v1::ListEvaluationsResponse* response) override;
  grpc::Status ListRows(Context* context, const v1::ListRowsRequest* request,
                        v1::ListRowsResponse* response) override;
  grpc::Status CompareJobs(Context* context, const v1::CompareJobsRequest* request,
                           v1::Comparison* response) override;
  grpc::Status CreateSignInCode(Context* context, const v1::CreateSignInCodeRequest* request,
                                v1::CreateSignInCodeResponse* response) override;
  grpc::Status ReadLog(Context* context, const v1::ReadLogRequest* request,
                       v1::ReadLogResponse* response) override;
  grpc::Status ListNodes(Context* context, const v1::ListNodesRequest* request,
                         v1::ListNodesResponse* response) override;
  grpc::Status GetServer(Context* context, const v1::GetServerRequest* request,
                         v1::Server* response) override;
  grpc::Status GetUsage(Context* context, const v1::GetUsageRequest* request,
                        v1::GetUsageResponse* response) override;

  // sweep_calls.cc
  grpc::Status GetSweep(Context* context, const v1::GetSweepRequest* request,
                        v1::Sweep* response) override;
  grpc::Status ListSweeps(Context* context, const v1::ListSweepsRequest* request,
                          v1::ListSweepsResponse* response) override;

  // export_calls.cc
  grpc::Status ListExports(Context* context, const v1::ListExportsRequest* request,
                           v1::ListExportsResponse* response) override;

  // admin_calls.cc
  grpc::Status DrainNode(Context* context, const v1::DrainNodeRequest* request,
                         v1::Node* response) override;
  grpc::Status UndrainNode(Context* context, const v1::UndrainNodeRequest* request,
                           v1::Node* response) override;
  grpc::Status ForgetNode(Context* context, const v1::ForgetNodeRequest* request,
                          Empty* response) override;
  grpc::Status Backup(Context* context, const v1::BackupRequest* request,
                      grpc::ServerWriter<v1::BackupResponse>* stream) override;
  grpc::Status CreateToken(Context* context, const v1::CreateTokenRequest* request,
                           v1::CreateTokenResponse* response) override;
  grpc::Status ListTokens(Context* context, const v1::ListTokensRequest* request,
                          v1::ListTokensResponse* response) override;
  grpc::Status RevokeToken(Context* context, const v1::RevokeTokenRequest* request,
                           v1::Token* response) override;

 private:
  // Every call goes through here.
  grpc::Status Serve(const Context& context, Right right,
                     const std::function<absl::Status(const v1::Token& caller)>& call) {
    const absl::StatusOr<v1::Token> caller =
        tokens_.Check(AuthorizationIn(context.client_metadata()), right);
    return ToGrpc(caller.ok() ? call(*caller) : caller.status());
  }
  template <typename Request, typename Response>
  grpc::Status Share(const Context& context, Shared<Request, Response> call, const Request& request,
                     Response& response) {
    return Serve(context, Right::kSubmit,
                 [&](const v1::Token& caller) { return (this->*call)(caller, request, response); });
  }
  // What the caller's token and the operator allow of a spec.
  absl::Status CheckAllowed(const v1::Token& caller, const v1::JobSpec& spec) const;
  absl::Status CheckInputs(const v1::Environment& environment, const Uploads& uploads);
  // After a failure the call can be repeated, since it has a request_id.
  absl::Status Refer(const std::string& job, const Uploads& uploads);
  static std::string NewId(std::string_view kind);
  // For the job's owner or an admin.
  absl::Status Change(const v1::Token& caller, const std::string& id, v1::Job* job,
                      const std::function<absl::Status(JobEdit&)>& change);
  absl::Status ChangeNode(const std::string& name, v1::Node* node,
                          const std::function<absl::Status(Cluster&)>& change);

  Core& core_;
  Tokens& tokens_;
  ReportOptions reporting_;
  std::mutex mutex_;
  v1::Server description_;
  // One at a time, since each is a copy of the whole database.
  std::mutex backing_up_;
};

}  // namespace ballast
