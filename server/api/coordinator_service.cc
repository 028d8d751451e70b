#include "server/api/coordinator_service.h"

#include <fcntl.h>

#include <algorithm>

#include "absl/strings/numbers.h"
#include "common/job_folder.h"
#include "common/rpc.h"

namespace ballast {
namespace {

constexpr int kDefaultPageSize = 100;
constexpr int kMaxPageSize = 1000;
constexpr int64_t kMaxLogBytes = 256 << 10;

// Answers a List call. A page token is the key of the last item sent. `fetch`
// takes that key, 0 at first, and a limit; `add` puts an item in the response
// and returns its key.
template <typename Request, typename Response, typename Fetch, typename Add>
absl::Status FillPage(const Request& request, Response& response, Fetch fetch, Add add) {
  int64_t key = 0;
  if (!request.page_token().empty() && (!absl::SimpleAtoi(request.page_token(), &key) || key < 1)) {
    return Invalid("page_token is not one that this server gave.");
  }
  if (request.page_size() < 0) return Invalid("page_size is negative.");
  const int size =
      request.page_size() == 0 ? kDefaultPageSize : std::min(request.page_size(), kMaxPageSize);
  // One more than fits, to know whether there is a next page.
  const auto items = fetch(key, size + 1);
  for (int i = 0; i < std::min<int64_t>(size, std::ssize(items)); ++i) key = add(items[i]);
  if (std::ssize(items) > size) response.set_next_page_token(absl::StrCat(key));
  return absl::OkStatus();
}

absl::Status ReadLogPiece(const v1::Job& job, const v1::ReadLogRequest& request,
                          std::string& data) {
  if (request.offset() < 0) return Invalid("offset is negative.");
  if (request.attempt() < 1 || request.attempt() > job.attempts_size()) {
    return absl::NotFoundError(absl::StrCat(job.id(), " has no attempt ", request.attempt(), "."));
  }
  if (request.rank() < 0 || request.rank() >= job.attempts(request.attempt() - 1).ranks_size()) {
    return absl::NotFoundError(
        absl::StrCat("Attempt ", request.attempt(), " has no rank ", request.rank(), "."));
  }
  const absl::StatusOr<File> file =
      File::Open(RankLog(AttemptFolder(job.folder(), request.attempt()), request.rank()), O_RDONLY);
  if (absl::IsNotFound(file.status())) return absl::OkStatus();  // It has not started yet.
  RETURN_IF_ERROR(file.status());
  ASSIGN_OR_RETURN(data, file->ReadUpTo(request.offset(), kMaxLogBytes));
  return absl::OkStatus();
}

}  // namespace

void CoordinatorService::Describe(const v1::Server& description) {
  const std::scoped_lock lock(mutex_);
  description_ = description;
}

grpc::Status CoordinatorService::Change(const std::string& id, v1::Job* job,
                                        const std::function<absl::Status(Lifecycle&)>& change) {
  core_.NoteClientCall();
  return ToGrpc(core_.Write([&](Cluster& cluster, absl::Time now) -> absl::Status {
    ASSIGN_OR_RETURN(*job, cluster.Change(id, now, change));
    return absl::OkStatus();
  }));
}

absl::Status CoordinatorService::ReadJob(
    const std::string& id, const std::function<absl::Status(Store&, const v1::JobRecord&)>& query) {
  core_.NoteClientCall();
  return core_.Read([&](Store& store) {
    const std::optional<v1::JobRecord> record = store.FindJob(id);
    return record ? query(store, *record) : NoSuchJob(id);
  });
}

grpc::Status CoordinatorService::CreateJob(Context* /*context*/,
                                           const v1::CreateJobRequest* request, v1::Job* job) {
  core_.NoteClientCall();
  const auto new_id = [] { return "job-" + RandomHex(4); };
  return ToGrpc(core_.Write([&](Cluster& cluster, absl::Time now) -> absl::Status {
    ASSIGN_OR_RETURN(*job, cluster.Create(*request, user_, new_id, now));
    return absl::OkStatus();
  }));
}

grpc::Status CoordinatorService::GetJob(Context* /*context*/, const v1::GetJobRequest* request,
                                        v1::Job* job) {
  return ToGrpc(ReadJob(request->id(), [&](Store&, const v1::JobRecord& record) {
    *job = record.job();
    return absl::OkStatus();
  }));
}

grpc::Status CoordinatorService::ListJobs(Context* /*context*/, const v1::ListJobsRequest* request,
                                          v1::ListJobsResponse* response) {
  core_.NoteClientCall();
  return ToGrpc(core_.Read([&](Store& store) {
    return FillPage(
        *request, *response,
        [&](int64_t key, int limit) {
          return store.ListJobs(*request, key > 0 ? key : std::numeric_limits<int64_t>::max(),
                                limit);
        },
        [&](const auto& item) {
          *response->add_jobs() = item.second;
          return item.first;
        });
  }));
}

grpc::Status CoordinatorService::WatchJob(Context* context, const v1::WatchJobRequest* request,
                                          grpc::ServerWriter<v1::WatchJobResponse>* stream) {
  int events_sent = request->after_event();
  std::string last_sent;
  for (int64_t commit = -1; !context->IsCancelled();) {
    commit = core_.AwaitCommit(commit, absl::Milliseconds(250));
    bool caught_up = false;
    do {
      v1::WatchJobResponse update;
      const absl::Status read = ReadJob(request->id(), [&](Store& store,
                                                           const v1::JobRecord& record) {
        *update.mutable_job() = record.job();
        if (record.has_last_step()) *update.mutable_last_step() = record.last_step();
        for (const v1::Event& event : store.ListEvents(request->id(), events_sent, kMaxPageSize)) {
          *update.add_events() = event;
          events_sent = event.number();
        }
        caught_up = events_sent >= record.events();
        return absl::OkStatus();
      });
      if (!read.ok()) return ToGrpc(read);
      const std::string job = update.job().SerializeAsString();
      const bool news = std::exchange(last_sent, job) != job || !update.events().empty();
      if (news && !stream->Write(update)) return grpc::Status::CANCELLED;
      if (caught_up && IsStopped(update.job().state())) return grpc::Status::OK;
    } while (!caught_up);
  }
  return grpc::Status::CANCELLED;
}

grpc::Status CoordinatorService::PauseJob(Context* /*context*/, const v1::PauseJobRequest* request,
                                          v1::Job* job) {
  return Change(request->id(), job, [](Lifecycle& life) { return life.Pause(); });
}

grpc::Status CoordinatorService::ResumeJob(Context* /*context*/,
                                           const v1::ResumeJobRequest* request, v1::Job* job) {
  return Change(request->id(), job, [&](Lifecycle& life) { return life.Resume(*request); });
}

grpc::Status CoordinatorService::CancelJob(Context* /*context*/,
                                           const v1::CancelJobRequest* request, v1::Job* job) {
  return Change(request->id(), job, [](Lifecycle& life) { return life.Cancel(); });
}

grpc::Status CoordinatorService::ListSteps(Context* /*context*/,
                                           const v1::ListRecordsRequest* request,
                                           v1::ListStepsResponse* response) {
  return ToGrpc(ReadJob(request->job_id(), [&](Store& store, const v1::JobRecord&) {
    return FillPage(
        *request, *response,
        [&](int64_t key, int limit) { return store.ListSteps(request->job_id(), key, limit); },
        [&](const v1::Step& step) { return (*response->add_steps() = step).step(); });
  }));
}

grpc::Status CoordinatorService::ListEvents(Context* /*context*/,
                                            const v1::ListRecordsRequest* request,
                                            v1::ListEventsResponse* response) {
  return ToGrpc(ReadJob(request->job_id(), [&](Store& store, const v1::JobRecord&) {
    return FillPage(
        *request, *response,
        [&](int64_t key, int limit) { return store.ListEvents(request->job_id(), key, limit); },
        [&](const v1::Event& event) { return (*response->add_events() = event).number(); });
  }));
}

grpc::Status CoordinatorService::ListCheckpoints(Context* /*context*/,
                                                 const v1::ListRecordsRequest* request,
                                                 v1::ListCheckpointsResponse* response) {
  return ToGrpc(ReadJob(request->job_id(), [&](Store& store, const v1::JobRecord&) {
    return FillPage(
        *request, *response,
        [&](int64_t key, int limit) {
          return store.ListCheckpoints(request->job_id(), key, limit);
        },
        [&](const StoredCheckpoint& stored) {
          *response->add_checkpoints() = stored.checkpoint;
          return stored.sequence;
        });
  }));
}

grpc::Status CoordinatorService::ReadLog(Context* context, const v1::ReadLogRequest* request,
                                         v1::ReadLogResponse* response) {
  v1::GetJobRequest lookup;
  lookup.set_id(request->job_id());
  v1::Job job;
  const grpc::Status found = GetJob(context, &lookup, &job);
  // Outside the database's lock, since shared storage may be slow.
  return found.ok() ? ToGrpc(ReadLogPiece(job, *request, *response->mutable_data())) : found;
}

grpc::Status CoordinatorService::ListNodes(Context* /*context*/,
                                           const v1::ListNodesRequest* request,
                                           v1::ListNodesResponse* response) {
  core_.NoteClientCall();
  // Nodes are never forgotten, so a position serves as the key.
  int64_t position = 0;
  return ToGrpc(FillPage(
      *request, *response,
      [&](int64_t key, int /*limit*/) {
        std::vector<v1::Node> nodes = core_.Nodes();
        position = std::min<int64_t>(key, std::ssize(nodes));
        nodes.erase(nodes.begin(), nodes.begin() + position);
        return nodes;
      },
      [&](const v1::Node& node) {
        *response->add_nodes() = node;
        return ++position;
      }));
}

grpc::Status CoordinatorService::GetServer(Context* /*context*/,
                                           const v1::GetServerRequest* /*request*/,
                                           v1::Server* server) {
  const std::scoped_lock lock(mutex_);
  *server = description_;
  server->set_idle_seconds(absl::ToDoubleSeconds(core_.IdleTime()));
  server->set_ready_nodes(
      static_cast<int32_t>(std::ranges::count(core_.Nodes(), v1::Node::READY, &v1::Node::state)));
  return grpc::Status::OK;
}

}  // namespace ballast
