// Reading records a page at a time, for gRPC and for the web page alike.
#pragma once

#include <algorithm>

#include "absl/strings/numbers.h"
#include "common/storage/rank_log.h"
#include "server/core/core.h"

namespace ballast {

inline constexpr int kDefaultPageSize = 100;
inline constexpr int kMaxPageSize = 1000;
// A page ends once it is this large, so that it passes gRPC's default limit of 4 MiB.
inline constexpr size_t kFullPageBytes = 2 << 20;
inline constexpr int64_t kMaxLogBytes = 256 << 10;

inline size_t BytesOfItem(const google::protobuf::Message& item) { return item.ByteSizeLong(); }
inline size_t BytesOfItem(const StoredToken& item) { return BytesOfItem(item.token); }
inline size_t BytesOfItem(const StoredCheckpoint& item) { return BytesOfItem(item.checkpoint); }
inline size_t BytesOfItem(const std::pair<int64_t, v1::Job>& item) {
  return BytesOfItem(item.second);
}

inline size_t BytesOfItem(const std::pair<int64_t, v1::SweepRecord>& item) {
  return 2 * BytesOfItem(item.second);
}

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
  int added = 0;
  for (size_t bytes = 0;
       added < std::min<int64_t>(size, std::ssize(items)) && bytes < kFullPageBytes; ++added) {
    key = add(items[added]);
    bytes += BytesOfItem(items[added]);
  }
  if (std::ssize(items) > added) response.set_next_page_token(absl::StrCat(key));
  return absl::OkStatus();
}

// Runs `query` in the same view as the job was read in. `id` may be its name, or an id's start.
absl::Status ReadJob(Core& core, const std::string& id,
                     const std::function<absl::Status(Store&, const v1::JobRecord&)>& query);
absl::StatusOr<v1::JobRecord> ReadRecord(Core& core, const std::string& id);

absl::Status PageOfJobs(Core& core, const v1::ListJobsRequest& request,
                        v1::ListJobsResponse& response);
absl::Status PageOfCheckpoints(Core& core, const v1::ListRecordsRequest& request,
                               v1::ListCheckpointsResponse& response);
absl::Status PageOfEvaluations(Core& core, const v1::ListRecordsRequest& request,
                               v1::ListEvaluationsResponse& response);
absl::Status ReadSweep(Core& core, const v1::GetSweepRequest& request, v1::Sweep& response);
absl::Status PageOfSweeps(Core& core, const v1::ListSweepsRequest& request,
                          v1::ListSweepsResponse& response);
absl::Status ReadExports(Core& core, const v1::ListExportsRequest& request,
                         v1::ListExportsResponse& response);
// For its job's owner or an admin.
absl::StatusOr<v1::Export> ReadExport(Core& core, const v1::Token& caller, const std::string& id);
absl::Status PageOfNodes(Core& core, const v1::ListNodesRequest& request,
                         v1::ListNodesResponse& response);
// With `tail`, the offset is passed over for the log's last piece.
absl::StatusOr<LogPiece> PieceOfLog(Core& core, const v1::ReadLogRequest& request,
                                    bool tail = false);

}  // namespace ballast
