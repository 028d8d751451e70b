#include "server/api/pages.h"

#include "common/remote/s3_store.h"
#include "common/storage/job_folder.h"
#include "server/sweep/ranking.h"

namespace ballast {
namespace {

absl::StatusOr<Path> LogOf(const v1::Job& job, const v1::ReadLogRequest& request) {
  if (request.source() == v1::ReadLogRequest::PREPARATION) return PreparationLog(job.folder());
  if (request.source() == v1::ReadLogRequest::RESCUE) return RescueLog(job.folder());
  if (request.attempt() < 1 || request.attempt() > job.attempts_size()) {
    return absl::NotFoundError(absl::StrCat(job.id(), " has no attempt ", request.attempt(), "."));
  }
  if (request.rank() < 0 || request.rank() >= job.attempts(request.attempt() - 1).ranks_size()) {
    return absl::NotFoundError(
        absl::StrCat("Attempt ", request.attempt(), " has no rank ", request.rank(), "."));
  }
  return RankLog(AttemptFolder(job.folder(), request.attempt()), request.rank());
}

v1::Sweep StandingsIn(Store& store, const v1::SweepRecord& record) {
  std::optional<v1::JobRecord> trial;
  return Standings(record, [&](const std::string& id) {
    trial = store.FindJob(id);
    return trial ? &*trial : nullptr;
  });
}

}  // namespace

absl::Status ReadJob(Core& core, const std::string& id,
                     const std::function<absl::Status(Store&, const v1::JobRecord&)>& query) {
  core.NoteClientCall();
  return core.Read([&](Store& store) -> absl::Status {
    ASSIGN_OR_RETURN(const std::string resolved, store.ResolveJob(id));
    return query(store, store.FindJob(resolved).value_or(v1::JobRecord()));
  });
}

absl::StatusOr<v1::JobRecord> ReadRecord(Core& core, const std::string& id) {
  v1::JobRecord copy;
  RETURN_IF_ERROR(ReadJob(core, id, [&](Store&, const v1::JobRecord& record) {
    copy = record;
    return absl::OkStatus();
  }));
  return copy;
}

absl::Status PageOfJobs(Core& core, const v1::ListJobsRequest& request,
                        v1::ListJobsResponse& response) {
  if (!v1::Job::State_IsValid(request.state()))
    return Invalid("state is not one that this server knows.");
  if (!v1::Attempt::Cause_IsValid(request.cause()))
    return Invalid("cause is not one that this server knows.");
  core.NoteClientCall();
  return core.Read([&](Store& store) {
    absl::Status status;
    status.Update(FillPage(
        request, response,
        [&](int64_t key, int limit) {
          if (!Store::NeedsSearch(request))
            return store.ListJobs(request, key > 0 ? key : std::numeric_limits<int64_t>::max(),
                                  limit);
          auto found = store.SearchJobs(request, key, limit);
          status = found.status();
          return std::move(found).value_or(std::vector<std::pair<int64_t, v1::Job>>());
        },
        [&](const auto& item) {
          *response.add_jobs() = item.second;
          return item.first;
        }));
    return status;
  });
}

absl::Status PageOfCheckpoints(Core& core, const v1::ListRecordsRequest& request,
                               v1::ListCheckpointsResponse& response) {
  return ReadJob(core, request.job_id(), [&](Store& store, const v1::JobRecord& record) {
    return FillPage(
        request, response,
        [&](int64_t key, int limit) {
          return store.ListCheckpoints(record.job().id(), key, limit);
        },
        [&](const StoredCheckpoint& stored) {
          *response.add_checkpoints() = stored.checkpoint;
          return stored.sequence;
        });
  });
}

absl::Status PageOfEvaluations(Core& core, const v1::ListRecordsRequest& request,
                               v1::ListEvaluationsResponse& response) {
  return ReadJob(core, request.job_id(), [&](Store& store, const v1::JobRecord& record) {
    const std::string& id = record.job().id();
    const int64_t first =
        request.newest() > 0 ? store.FirstOfNewestEvaluations(id, request.newest()) : 0;
    // The key is the step to go on from, since there is a step 0.
    return FillPage(
        request, response,
        [&](int64_t key, int limit) {
          return store.ListEvaluations(id, std::max(first, key), limit);
        },
        [&](const v1::Evaluation& each) {
          return int64_t{(*response.add_evaluations() = each).step()} + 1;
        });
  });
}

absl::Status ReadSweep(Core& core, const v1::GetSweepRequest& request, v1::Sweep& response) {
  core.NoteClientCall();
  return core.Read([&](Store& store) -> absl::Status {
    ASSIGN_OR_RETURN(const std::string id, store.ResolveSweep(request.id()));
    response = StandingsIn(store, store.FindSweep(id).value_or(v1::SweepRecord()));
    return absl::OkStatus();
  });
}

absl::Status PageOfSweeps(Core& core, const v1::ListSweepsRequest& request,
                          v1::ListSweepsResponse& response) {
  core.NoteClientCall();
  return core.Read([&](Store& store) {
    return FillPage(
        request, response,
        [&](int64_t key, int limit) {
          return store.ListSweeps(key > 0 ? key : std::numeric_limits<int64_t>::max(), limit);
        },
        [&](const auto& item) {
          *response.add_sweeps() = StandingsIn(store, item.second);
          return item.first;
        });
  });
}

absl::Status PageOfNodes(Core& core, const v1::ListNodesRequest& request,
                         v1::ListNodesResponse& response) {
  core.NoteClientCall();
  // Nodes are seldom forgotten, so a position serves as the key.
  int64_t position = 0;
  return FillPage(
      request, response,
      [&](int64_t key, int limit) {
        std::vector<v1::Node> nodes;
        core.Inspect([&](const Cluster& cluster) { nodes = cluster.Nodes(position = key, limit); });
        return nodes;
      },
      [&](const v1::Node& node) {
        *response.add_nodes() = node;
        return ++position;
      });
}

absl::StatusOr<LogPiece> PieceOfLog(Core& core, const v1::ReadLogRequest& request, bool tail) {
  ASSIGN_OR_RETURN(const v1::JobRecord record, ReadRecord(core, request.job_id()));
  const v1::Job& job = record.job();
  if (request.offset() < 0) return Invalid("offset is negative.");
  ASSIGN_OR_RETURN(const Path log, LogOf(job, request));
  return ReadLogPiece(StoreOf(log), log, tail ? std::nullopt : std::optional(request.offset()),
                      kMaxLogBytes);
}

}  // namespace ballast
