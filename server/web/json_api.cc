#include "server/web/json_api.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_split.h"
#include "common/base/proto_json.h"
#include "common/job/command_job.h"
#include "common/job/description.h"
#include "common/job/spec.h"
#include "google/protobuf/util/json_util.h"
#include "server/api/comparison.h"
#include "server/api/pages.h"
#include "server/api/rows.h"

namespace ballast {
namespace {

using Query = std::multimap<std::string, std::string>;

constexpr int kMostPoints = 2000;

// The query's keys are the request's fields. That of a list may repeat.
template <typename Request>
absl::StatusOr<Request> RequestOf(const Query& query) {
  nlohmann::json fields = nlohmann::json::object();
  for (const auto& [key, value] : query) {
    if (value.empty()) continue;
    const google::protobuf::FieldDescriptor* field = Request::descriptor()->FindFieldByName(key);
    nlohmann::json& slot = fields[AsUtf8(key)];
    (field != nullptr && field->is_repeated() ? slot[slot.size()] : slot) = AsUtf8(value);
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

// A page may be on a shared screen, so it shows nobody's secrets.
v1::Job Shown(v1::Job job) {
  HideSecrets(*job.mutable_spec());
  return job;
}

// For a name, which may hold a slash.
absl::Status ShownJob(Core& core, const v1::GetJobRequest& request, v1::Job& response) {
  ASSIGN_OR_RETURN(const v1::JobRecord record, ReadRecord(core, request.id()));
  response = Shown(record.job());
  return absl::OkStatus();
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
  const int begun =
      job.attempts().empty() || !job.lineage().empty() ? 0 : job.attempts(0).start_step();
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

// In the words of `ballast show`.
Answer SettingsOf(const v1::Job& job) {
  const nlohmann::json settings = {
      {"lines",
       IsCommand(job.spec()) ? nlohmann::json::array() : nlohmann::json(DescribeTraining(job))},
      {"precision", DescribePrecision(job)}};
  return {.body = settings.dump()};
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
  if (path == "job") return Page(core, query, ShownJob);
  if (path == "compare") return Page(core, query, Compare);
  if (path == "sweeps") return Page(core, query, PageOfSweeps);
  if (path == "sweep") return Page(core, query, ReadSweep);
  const std::vector<std::string> parts = absl::StrSplit(path, '/');
  absl::StatusOr<Answer> answer = absl::NotFoundError("There is no such page.");
  if (parts.size() < 2 || parts.size() > 3 || parts[0] != "jobs") return answer;
  const std::string what = parts.size() == 3 ? parts[2] : "";
  Query with_job = query;
  with_job.erase("job_id");
  with_job.emplace("job_id", parts[1]);
  if (what == "evaluations") return Page(core, with_job, PageOfEvaluations);
  if (what == "exports") return Page(core, with_job, ReadExports);
  if (what == "rows") return Page(core, with_job, PageOfRows);
  if (what == "checkpoints") {
    if (!with_job.contains("page_size")) with_job.emplace("page_size", absl::StrCat(kMaxPageSize));
    return Page(core, with_job, PageOfCheckpoints);
  }
  if (what == "log") {
    ASSIGN_OR_RETURN(const auto request, RequestOf<v1::ReadLogRequest>(with_job));
    ASSIGN_OR_RETURN(const LogPiece log, PieceOfLog(core, request, /*tail=*/true));
    return Answer{.body = log.data, .type = "text/plain; charset=utf-8"};
  }
  RETURN_IF_ERROR(ReadJob(core, parts[1], [&](Store& store, const v1::JobRecord& record) {
    if (what.empty()) answer = Answer{.body = ToJson(Shown(record.job()))};
    if (what == "settings") answer = SettingsOf(record.job());
    if (what == "series") answer = SeriesOf(store, record.job(), query);
    if (what == "events") answer = NewestEvents(store, record, query);
    return absl::OkStatus();
  }));
  return answer;
}

}  // namespace ballast
