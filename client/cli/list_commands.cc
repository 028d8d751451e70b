// The commands that list records: a table, or with --json one object a line.
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "common/proto_json.h"
#include "common/records.h"
#include "common/suggest.h"
#include "common/units.h"

namespace ballast {
namespace {

using Stub = Client::Stub;
using Cells = std::vector<std::string>;

template <typename Record>
std::string ValidationLoss(const Record& record) {
  return record.has_validation_loss() ? absl::StrFormat("%.4f", record.validation_loss()) : "";
}

Cells Row(const v1::Job& job) {
  return {job.id(),
          job.name(),
          job.user(),
          v1::Job::State_Name(job.state()),
          absl::StrCat(job.step(), "/", job.total_steps()),
          absl::StrCat(job.restarts()),
          FormatTime(job.create_time())};
}

Cells Row(const v1::Step& step) {
  return {absl::StrCat(step.step()),
          absl::StrFormat("%.4f", step.loss()),
          absl::StrFormat("%.4g", step.grad_norm()),
          absl::StrFormat("%.3g", step.learning_rate()),
          absl::StrFormat("%.10g", step.loss_scale()),
          absl::StrCat(step.overflows()),
          absl::StrCat(step.target_tokens()),
          absl::StrFormat("%.3f", step.seconds()),
          absl::StrCat(step.attempt()),
          ValidationLoss(step)};
}

Cells Row(const v1::Event& event) {
  return {FormatTime(event.time()), v1::Event::Kind_Name(event.kind()), event.message()};
}

Cells Row(const v1::Checkpoint& checkpoint) {
  return {absl::StrCat(checkpoint.step()),
          absl::StrCat(checkpoint.attempt()),
          v1::Checkpoint::State_Name(checkpoint.state()),
          absl::StrCat(checkpoint.rank_count()),
          FormatBytes(BytesOf(checkpoint)),
          ValidationLoss(checkpoint),
          checkpoint.path()};
}

Cells Row(const v1::Node& node) {
  return {node.name(),
          v1::Node::State_Name(node.state()),
          absl::StrCat(node.used_gpus(), "/", node.gpus_size()),
          absl::StrCat(node.used_cpu_slots(), "/", node.cpu_slots()),
          FormatBytes(node.memory_bytes()),
          node.gpus().empty() ? "" : node.gpus(0).name()};
}

// `records` gives a page's list. At most `limit` are printed.
template <typename Request, typename Response, typename Records>
absl::Status PrintAll(Client& client, const Arguments& arguments,
                      Client::Method<Request, Response> method, const Request& request,
                      Records records, Cells heading,
                      int64_t limit = std::numeric_limits<int64_t>::max()) {
  Table table(std::move(heading));
  bool more = false;
  RETURN_IF_ERROR(client.List(method, request, [&](const Response& page) {
    for (const auto& record : records(page)) {
      more = limit-- <= 0;
      if (more) break;
      arguments.json ? Print(ToJson(record)) : table.Add(Row(record));
    }
    if (!arguments.json) table.Flush();
    return !more;
  }));
  if (more && !arguments.limit) WriteLine(stderr, "There are more; --limit shows them.");
  return absl::OkStatus();
}

v1::ListRecordsRequest RecordsOf(const std::string& id) {
  v1::ListRecordsRequest request;
  request.set_job_id(id);
  return request;
}

}  // namespace

absl::Status ListJobs(Client& client, const Arguments& arguments) {
  constexpr int kShownToPeople = 50;
  v1::ListJobsRequest request;
  request.set_name(arguments.name);
  if (!arguments.state.empty()) {
    std::vector<std::string> states;
    for (int state = v1::Job::QUEUED; state <= v1::Job::State_MAX; ++state) {
      states.emplace_back(v1::Job::State_Name(state));
      if (states.back() == absl::AsciiStrToUpper(arguments.state)) {
        request.set_state(static_cast<v1::Job::State>(state));
      }
    }
    if (request.state() == v1::Job::STATE_UNSPECIFIED) {
      return Invalid("--state cannot be \"", arguments.state, "\". ",
                     Suggest(arguments.state, states));
    }
  }
  const int limit =
      arguments.limit.value_or(arguments.json ? std::numeric_limits<int>::max() : kShownToPeople);
  request.set_page_size(std::min(limit, 999) + 1);
  return PrintAll(
      client, arguments, &Stub::ListJobs, request, [](const auto& page) { return page.jobs(); },
      {"ID", "NAME", "USER", "STATE", "STEP", "RESTARTS", "CREATED"}, limit);
}

absl::Status ListSteps(Client& client, const Arguments& arguments) {
  return PrintAll(client, arguments, &Stub::ListSteps, RecordsOf(arguments.id),
                  [](const auto& page) { return page.steps(); },
                  {"STEP", "LOSS", "GRAD NORM", "RATE", "SCALE", "OVERFLOWS", "TOKENS", "SECONDS",
                   "ATTEMPT", "VALIDATION"});
}

absl::Status ListEvents(Client& client, const Arguments& arguments) {
  return PrintAll(client, arguments, &Stub::ListEvents, RecordsOf(arguments.id),
                  [](const auto& page) { return page.events(); }, {"TIME", "KIND", "MESSAGE"});
}

absl::Status ListCheckpoints(Client& client, const Arguments& arguments) {
  return PrintAll(client, arguments, &Stub::ListCheckpoints, RecordsOf(arguments.id),
                  [](const auto& page) { return page.checkpoints(); },
                  {"STEP", "ATTEMPT", "STATE", "RANKS", "SIZE", "VALIDATION", "PATH"});
}

absl::Status ListNodes(Client& client, const Arguments& arguments) {
  return PrintAll(client, arguments, &Stub::ListNodes, v1::ListNodesRequest(),
                  [](const auto& page) { return page.nodes(); },
                  {"NAME", "STATE", "GPUS USED", "CPU SLOTS USED", "MEMORY", "GPU"});
}

absl::StatusOr<std::vector<v1::Checkpoint>> FetchCheckpoints(Client& client,
                                                             const std::string& id) {
  std::vector<v1::Checkpoint> all;
  RETURN_IF_ERROR(client.List(&Stub::ListCheckpoints, RecordsOf(id), [&](const auto& page) {
    all.insert(all.end(), page.checkpoints().begin(), page.checkpoints().end());
    return true;
  }));
  return all;
}

}  // namespace ballast
