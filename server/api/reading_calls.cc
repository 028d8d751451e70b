// CoordinatorService: the calls that change nothing.
#include "common/base/units.h"
#include "google/protobuf/util/message_differencer.h"
#include "server/api/comparison.h"
#include "server/api/coordinator_service.h"
#include "server/api/pages.h"
#include "server/api/rows.h"

namespace ballast {
namespace {

// Sends the job if it has changed, with every event not yet sent. True once it has stopped.
absl::StatusOr<bool> SendNews(Core& core, const v1::Token& caller, v1::WatchJobRequest& watch,
                              v1::Job& last_sent,
                              const std::function<bool(const v1::WatchJobResponse&)>& send) {
  while (true) {
    v1::WatchJobResponse update;
    bool caught_up = false;
    RETURN_IF_ERROR(ReadJob(core, watch.id(), [&](Store& store, const v1::JobRecord& record) {
      *update.mutable_job() = record.job();
      if (record.has_last_step()) *update.mutable_last_step() = record.last_step();
      for (const v1::Event& event :
           store.ListEvents(watch.id(), watch.after_event(), kMaxPageSize)) {
        watch.set_after_event((*update.add_events() = event).number());
      }
      caught_up = update.events_size() < kMaxPageSize;
      return absl::OkStatus();
    }));
    HideSecrets(caller, *update.mutable_job());
    // Not by their bytes: a map is written in no fixed order.
    const bool news =
        !google::protobuf::util::MessageDifferencer::Equals(last_sent, update.job()) ||
        !update.events().empty();
    last_sent = update.job();
    if (news && !send(update))
      return absl::CancelledError("The watcher has gone, or stopped reading.");
    if (caught_up) return IsStopped(update.job().state());
  }
}

}  // namespace

grpc::Status CoordinatorService::GetJob(Context* context, const v1::GetJobRequest* request,
                                        v1::Job* response) {
  return Serve(*context, Right::kRead, [&](const v1::Token& caller) -> absl::Status {
    ASSIGN_OR_RETURN(v1::JobRecord record, ReadRecord(core_, request->id()));
    response->Swap(record.mutable_job());
    HideSecrets(caller, *response);
    return absl::OkStatus();
  });
}

grpc::Status CoordinatorService::ListJobs(Context* context, const v1::ListJobsRequest* request,
                                          v1::ListJobsResponse* response) {
  return Serve(*context, Right::kRead, [&](const v1::Token& caller) -> absl::Status {
    RETURN_IF_ERROR(PageOfJobs(core_, *request, *response));
    for (v1::Job& job : *response->mutable_jobs()) HideSecrets(caller, job);
    return absl::OkStatus();
  });
}

grpc::Status CoordinatorService::WatchJob(Context* context, const v1::WatchJobRequest* request,
                                          grpc::ServerWriter<v1::WatchJobResponse>* stream) {
  return Serve(*context, Right::kRead, [&](const v1::Token& caller) -> absl::Status {
    ASSIGN_OR_RETURN(const v1::JobRecord record, ReadRecord(core_, request->id()));
    ASSIGN_OR_RETURN(const auto watcher, core_.watchers().Add(record.job().id(), caller.user(),
                                                              [context] { context->TryCancel(); }));
    const auto send = [&](const v1::WatchJobResponse& update) {
      return watcher->Write([&] { return stream->Write(update); });
    };
    v1::WatchJobRequest watch = *request;
    watch.set_id(record.job().id());
    for (v1::Job last_sent; !context->IsCancelled();) {
      const bool changed = watcher->Await(absl::Milliseconds(500));
      // It may have been revoked meanwhile.
      RETURN_IF_ERROR(tokens_.Identify(AuthorizationIn(context->client_metadata())).status());
      if (!changed) continue;
      ASSIGN_OR_RETURN(const bool stopped, SendNews(core_, caller, watch, last_sent, send));
      if (stopped) return absl::OkStatus();
    }
    return absl::CancelledError();
  });
}

grpc::Status CoordinatorService::ListSteps(Context* context, const v1::ListRecordsRequest* request,
                                           v1::ListStepsResponse* response) {
  return Serve(*context, Right::kRead, [&](const v1::Token&) -> absl::Status {
    return ReadJob(core_, request->job_id(), [&](Store& store, const v1::JobRecord& record) {
      return FillPage(
          *request, *response,
          [&](int64_t key, int limit) { return store.ListSteps(record.job().id(), key, limit); },
          [&](const v1::Step& step) { return (*response->add_steps() = step).step(); });
    });
  });
}

grpc::Status CoordinatorService::ListEvents(Context* context, const v1::ListRecordsRequest* request,
                                            v1::ListEventsResponse* response) {
  return Serve(*context, Right::kRead, [&](const v1::Token&) -> absl::Status {
    return ReadJob(core_, request->job_id(), [&](Store& store, const v1::JobRecord& record) {
      return FillPage(
          *request, *response,
          [&](int64_t key, int limit) { return store.ListEvents(record.job().id(), key, limit); },
          [&](const v1::Event& event) { return (*response->add_events() = event).number(); });
    });
  });
}

grpc::Status CoordinatorService::ListCheckpoints(Context* context,
                                                 const v1::ListRecordsRequest* request,
                                                 v1::ListCheckpointsResponse* response) {
  return Serve(*context, Right::kRead, [&](const v1::Token&) -> absl::Status {
    return PageOfCheckpoints(core_, *request, *response);
  });
}

grpc::Status CoordinatorService::ListEvaluations(Context* context,
                                                 const v1::ListRecordsRequest* request,
                                                 v1::ListEvaluationsResponse* response) {
  return Serve(*context, Right::kRead,
               [&](const v1::Token&) { return PageOfEvaluations(core_, *request, *response); });
}

grpc::Status CoordinatorService::ListRows(Context* context, const v1::ListRowsRequest* request,
                                          v1::ListRowsResponse* response) {
  return Serve(*context, kRightToRows,
               [&](const v1::Token&) { return PageOfRows(core_, *request, *response); });
}

grpc::Status CoordinatorService::CompareJobs(Context* context,
                                             const v1::CompareJobsRequest* request,
                                             v1::Comparison* response) {
  return Serve(*context, Right::kRead,
               [&](const v1::Token&) { return Compare(core_, *request, *response); });
}

grpc::Status CoordinatorService::CreateSignInCode(Context* context,
                                                  const v1::CreateSignInCodeRequest* request,
                                                  v1::CreateSignInCodeResponse* response) {
  return Serve(*context, Right::kRead, [&](const v1::Token& caller) {
    response->set_code(tokens_.MakeSignInCode(caller, request->may_change()));
    return absl::OkStatus();
  });
}

grpc::Status CoordinatorService::ReadLog(Context* context, const v1::ReadLogRequest* request,
                                         v1::ReadLogResponse* response) {
  return Serve(*context, Right::kRead, [&](const v1::Token&) -> absl::Status {
    ASSIGN_OR_RETURN(LogPiece piece, PieceOfLog(core_, *request));
    response->set_offset(piece.offset);
    response->set_data(std::move(piece.data));
    return absl::OkStatus();
  });
}

grpc::Status CoordinatorService::ListNodes(Context* context, const v1::ListNodesRequest* request,
                                           v1::ListNodesResponse* response) {
  return Serve(*context, Right::kRead, [&](const v1::Token&) -> absl::Status {
    return PageOfNodes(core_, *request, *response);
  });
}

grpc::Status CoordinatorService::GetServer(Context* context,
                                           const v1::GetServerRequest* /*request*/,
                                           v1::Server* response) {
  return Serve(*context, Right::kRead, [&](const v1::Token&) -> absl::Status {
    {
      const std::scoped_lock lock(mutex_);
      *response = description_;
    }
    response->set_idle_seconds(absl::ToDoubleSeconds(core_.IdleTime()));
    core_.Inspect([&](const Cluster& cluster) {
      for (const auto& [name, node] : cluster.nodes()) {
        response->set_ready_nodes(response->ready_nodes() +
                                  (StateOf(node) == v1::Node::READY ? 1 : 0));
        response->set_connected_nodes(response->connected_nodes() + (node.session != 0 ? 1 : 0));
      }
    });
    return absl::OkStatus();
  });
}

grpc::Status CoordinatorService::GetUsage(Context* context, const v1::GetUsageRequest* request,
                                          v1::GetUsageResponse* response) {
  return Serve(*context, Right::kRead, [&](const v1::Token&) -> absl::Status {
    core_.NoteClientCall();
    return core_.Read([&](Store& store) {
      for (const v1::Usage& usage : store.SumUsage(FromProto(request->since()), absl::Now()))
        *response->add_users() = usage;
      return absl::OkStatus();
    });
  });
}

}  // namespace ballast
