#include "server/web/json_api.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_split.h"
#include "common/base/proto_json.h"
#include "common/job/command_job.h"
#include "google/protobuf/util/json_util.h"
#include "server/api/pages.h"

namespace ballast {
namespace {

using Query = std::map<std::string, std::string>;

constexpr int kMostPoints = 2000;

// The query's keys are the request's fields.
template <typename Request>
absl::StatusOr<Request> RequestOf(const Query& query) {
  nlohmann::json fields = nlohmann::json::object();
  for (const auto& [key, value] : query) {
    if (!value.empty()) fields[AsUtf8(key)] = AsUtf8(value);
  }
  Request request;
  const absl::Status parsed = google::protobuf::util::JsonStringToMessage(fields.dump(), &request);
  if (!parsed.ok()) return Invalid("The query is wrong: ", parsed.message());
  return request;
}

template <typename Request, typename Response>
absl::StatusOr<Answer> Page(Core& core, const Query& query,
                            absl::Status (*fill)(Core&, const Request&, Response&)) {
  ASSIGN_OR_RETURN(const auto request, RequestOf<Request>(query));
  Response response;
  RETURN_IF_ERROR(fill(core, request, response));
  return Answer{.body = ToJson(response)};
}

// A page may be on a shared screen, so it shows nobody the values of env.
v1::Job Shown(v1::Job job) {
  HideEnv(*job.mutable_spec());
  return job;
}

absl::Status ShownJobs(Core& core, const v1::ListJobsRequest& request,
                       v1::ListJobsResponse& response) {
  RETURN_IF_ERROR(PageOfJobs(core, request, response));
  for (v1::Job& job : *response.mutable_jobs()) job = Shown(std::move(job));
  return absl::OkStatus();
}

absl::StatusOr<int> NumberIn(const Query& query, const std::string& key, int otherwise, int most) {
  const auto found = query.find(key);
  int number = otherwise;
  if (found != query.end() && !found->second.empty() &&
      (!absl::SimpleAtoi(found->second, &number) || number < 0)) {
    return Invalid(key, " must be a whole number, and not negative.");
  }
  return std::min(number, most);
}

absl::StatusOr<Answer> SeriesOf(Store& store, const v1::Job& job, const Query& query) {
  ASSIGN_OR_RETURN(const int points, NumberIn(query, "points", 500, kMostPoints));
  ASSIGN_OR_RETURN(const int last, NumberIn(query, "to", job.step(), job.step()));
  // A job from checkpoint.resume_from has no rows before its first attempt.
  const int begun = job.attempts().empty() ? 0 : job.attempts(0).start_step();
  ASSIGN_OR_RETURN(const int first,
                   NumberIn(query, "from", begun + 1, std::numeric_limits<int>::max()));
  const Series series =
      first > last ? Series()
                   : store.ReadSeries(job.id(), std::max(1, first), last, std::max(1, points));
  nlohmann::json columns = {{"width", series.width}};
  for (size_t column = 0; column < Series::kColumns.size(); ++column) {
    nlohmann::json& values = columns[Series::kColumns[column]] = nlohmann::json::array();
    for (const Series::Point& point : series.points)
      values.push_back(point[column] ? nlohmann::json(*point[column]) : nullptr);
  }
  nlohmann::json& logged = columns["logged"] = nlohmann::json::object();
  for (const auto& [name, means] : series.logged) {
    for (const auto& mean : means) logged[name].push_back(mean ? nlohmann::json(*mean) : nullptr);
  }
  return Answer{.body = columns.dump()};
}

absl::StatusOr<Answer> NewestEvents(Store& store, const v1::JobRecord& record, const Query& query) {
  ASSIGN_OR_RETURN(const int count, NumberIn(query, "page_size", kDefaultPageSize, kMaxPageSize));
  v1::ListEventsResponse response;
  for (const v1::Event& event : store.ListEvents(record.job().id(), record.events() - count, count))
    *response.add_events() = event;
  return Answer{.body = ToJson(response)};
}

}  // namespace

absl::StatusOr<Answer> AnswerApi(Core& core, std::string_view path, const Query& query) {
  if (path == "jobs") return Page(core, query, ShownJobs);
  if (path == "nodes") return Page(core, query, PageOfNodes);
  const std::vector<std::string> parts = absl::StrSplit(path, '/');
  absl::StatusOr<Answer> answer = absl::NotFoundError("There is no such page.");
  if (parts.size() < 2 || parts.size() > 3 || parts[0] != "jobs") return answer;
  const std::string what = parts.size() == 3 ? parts[2] : "";
  Query with_job = query;
  with_job["job_id"] = parts[1];
  if (what == "checkpoints") {
    with_job.try_emplace("page_size", absl::StrCat(kMaxPageSize));
    return Page(core, with_job, PageOfCheckpoints);
  }
  if (what == "log") {
    ASSIGN_OR_RETURN(const auto request, RequestOf<v1::ReadLogRequest>(with_job));
    ASSIGN_OR_RETURN(const LogPiece log, PieceOfLog(core, request, /*tail=*/true));
    return Answer{.body = log.data, .type = "text/plain; charset=utf-8"};
  }
  RETURN_IF_ERROR(ReadJob(core, parts[1], [&](Store& store, const v1::JobRecord& record) {
    if (what.empty()) answer = Answer{.body = ToJson(Shown(record.job()))};
    if (what == "series") answer = SeriesOf(store, record.job(), query);
    if (what == "events") answer = NewestEvents(store, record, query);
    return absl::OkStatus();
  }));
  return answer;
}

}  // namespace ballast
