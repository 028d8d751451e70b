// The commands that list records: a table, or with --json one object a line.
#include <format>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/cli/since.h"
#include "common/base/proto_json.h"
#include "common/base/suggest.h"
#include "common/base/units.h"
#include "common/job/records.h"
#include "common/job/results.h"

namespace ballast {
namespace {

using Stub = Client::Stub;
using Cells = std::vector<std::string>;

template <typename Record>
std::string ValidationLoss(const Record& record) {
  return FormatLoss(record.has_validation_loss(), record.validation_loss());
}

Cells Row(const v1::Job& job) {
  return {
      job.id(),
      job.name(),
      job.user(),
      v1::Job::State_Name(job.state()),
      StepsOf(job, "/"),
      ValidationLoss(job.results()),
      FormatLoss(job.results().has_best_validation_loss(), job.results().best_validation_loss()),
      FormatLoss(job.results().has_loss(), job.results().loss()),
      absl::StrCat(job.restarts()),
      FormatTime(job.create_time()),
      Pairs(job.spec().labels())};
}

Cells Row(const v1::Step& step) {
  std::string logged;
  for (const auto& [name, value] : LoggedIn(step))
    absl::StrAppendFormat(&logged, "%s%s=%.6g", logged.empty() ? "" : " ", name, value);
  return {absl::StrCat(step.step()),
          absl::StrFormat("%.4f", step.loss()),
          absl::StrFormat("%.4g", step.grad_norm()),
          absl::StrFormat("%.3g", step.learning_rate()),
          absl::StrFormat("%.10g", step.loss_scale()),
          absl::StrCat(step.overflows()),
          step.tokens() > 0 ? absl::StrCat(step.tokens()) : "",
          absl::StrCat(step.target_tokens()),
          absl::StrFormat("%.3f", step.seconds()),
          absl::StrCat(step.attempt()),
          ValidationLoss(step),
          logged};
}

Cells Row(const v1::Event& event) {
  return {FormatTime(event.time()), v1::Event::Kind_Name(event.kind()), event.message()};
}

Cells Row(const v1::Checkpoint& checkpoint) {
  return {absl::StrCat(checkpoint.step()),
          absl::StrCat(checkpoint.attempt()),
          v1::Checkpoint::State_Name(checkpoint.state()) + (checkpoint.pinned() ? ", pinned" : ""),
          absl::StrCat(checkpoint.rank_count()),
          FormatBytes(BytesOf(checkpoint)),
          ValidationLoss(checkpoint),
          checkpoint.path()};
}

Cells Row(const v1::Node& node) {
  std::string note = node.state_reason();
  for (const std::string& problem : node.gpu_problems()) {
    absl::StrAppend(&note, note.empty() ? "" : " ", problem);
  }
  return {node.name(),
          v1::Node::State_Name(node.state()),
          absl::StrCat(node.used_gpus(), "/", node.gpus_size()),
          absl::StrCat(node.used_cpu_slots(), "/", node.cpu_slots()),
          FormatBytes(node.memory_bytes()),
          node.gpus().empty() ? "" : node.gpus(0).name(),
          node.allows_commands() ? "yes" : "no",
          absl::AsciiStrToLower(
              v1::Node::Access_Name(std::max(node.storage_access(), v1::Node::FOLDER))),
          note};
}

Cells Row(const v1::Token& token) {
  return {token.id(),
          token.user(),
          absl::AsciiStrToLower(v1::Token::Role_Name(token.role())),
          token.has_max_priority() ? absl::StrCat(token.max_priority()) : "",
          token.has_max_slots() ? absl::StrCat(token.max_slots()) : "",
          FormatTime(token.create_time()),
          token.has_revoke_time() ? FormatTime(token.revoke_time()) : ""};
}

// Every cell is a number or a time, so none needs quoting. Numbers are exact.
std::string CsvRow(const v1::Step& step, const std::map<std::string, double>& logged) {
  const auto exact = [](double value) { return std::format("{}", value); };
  std::string row = absl::StrCat(
      step.step(), ",", exact(step.loss()), ",", exact(step.grad_norm()), ",",
      exact(step.learning_rate()), ",", exact(step.loss_scale()), ",", step.overflows(), ",",
      step.target_tokens(), ",", exact(step.seconds()), ",",
      absl::FormatTime("%Y-%m-%dT%H:%M:%E6SZ", FromProto(step.end_time()), absl::UTCTimeZone()),
      ",", step.attempt(), ",", step.has_validation_loss() ? exact(step.validation_loss()) : "",
      ",", step.tokens(), ",", step.rows_seen(), ",", step.rows(), ",",
      exact(step.evaluation_seconds()));
  for (const auto& [name, newest] : logged)
    absl::StrAppend(&row, ",", step.logged().contains(name) ? exact(step.logged().at(name)) : "");
  return row;
}

// In any letter case; 0 for none.
absl::StatusOr<int> ValueNamed(std::string_view flag, const std::string& name,
                               const google::protobuf::EnumDescriptor& values) {
  if (name.empty()) return 0;
  const std::string wanted = absl::StrReplaceAll(absl::AsciiStrToUpper(name), {{"-", "_"}});
  std::vector<std::string> names;
  for (int index = 1; index < values.value_count(); ++index) {
    if (names.emplace_back(values.value(index)->name()) == wanted)
      return values.value(index)->number();
  }
  return Invalid(flag, " cannot be \"", name, "\". ", Suggest(wanted, names));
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
  request.set_user(arguments.user);
  for (const std::string& label : arguments.labels) request.add_labels(AsUtf8(label));
  for (const std::string& condition : arguments.where) request.add_where(AsUtf8(condition));
  request.set_order_by(AsUtf8(arguments.sort));
  request.set_sweep(AsUtf8(arguments.sweep));
  ASSIGN_OR_RETURN(const int state,
                   ValueNamed("--state", arguments.state, *v1::Job::State_descriptor()));
  ASSIGN_OR_RETURN(const int cause,
                   ValueNamed("--cause", arguments.cause, *v1::Attempt::Cause_descriptor()));
  request.set_state(static_cast<v1::Job::State>(state));
  request.set_cause(static_cast<v1::Attempt::Cause>(cause));
  if (!arguments.since.empty()) {
    ASSIGN_OR_RETURN(*request.mutable_since(), ParseSince(arguments.since));
  }
  const int limit =
      arguments.limit.value_or(arguments.json ? std::numeric_limits<int>::max() : kShownToPeople);
  request.set_page_size(std::min(limit, 999) + 1);
  return PrintAll(
      client, arguments, &Stub::ListJobs, request, [](const auto& page) { return page.jobs(); },
      {"ID", "NAME", "USER", "STATE", "STEP", "VALIDATION", "BEST", "MEAN LOSS", "RESTARTS",
       "CREATED", "LABELS"},
      limit);
}

absl::Status ListSteps(Client& client, const Arguments& arguments) {
  if (arguments.csv) {
    std::string heading =
        "step,loss,grad_norm,learning_rate,loss_scale,overflows,target_tokens,seconds,end_time,"
        "attempt,validation_loss,tokens,rows_seen,rows,evaluation_seconds";
    ASSIGN_OR_RETURN(const v1::Job job, client.GetJob(arguments.id));
    const std::map<std::string, double> logged = LoggedIn(job);
    // The prefix also keeps a spreadsheet from taking a name for a formula.
    for (const auto& [name, newest] : logged)
      absl::StrAppend(&heading, ",\"logged.", absl::StrReplaceAll(name, {{"\"", "\"\""}}), "\"");
    return client.List(&Stub::ListSteps, RecordsOf(arguments.id), [&](const auto& page) {
      if (!heading.empty()) Print(std::exchange(heading, ""));
      for (const v1::Step& step : page.steps()) Print(CsvRow(step, logged));
      return true;
    });
  }
  return PrintAll(client, arguments, &Stub::ListSteps, RecordsOf(arguments.id),
                  [](const auto& page) { return page.steps(); },
                  {"STEP", "LOSS", "GRAD NORM", "RATE", "SCALE", "OVERFLOWS", "TOKENS", "TARGETS",
                   "SECONDS", "ATTEMPT", "VALIDATION", "LOGGED"});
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
                  {"NAME", "STATE", "GPUS USED", "CPU SLOTS USED", "MEMORY", "GPU", "COMMANDS",
                   "STORAGE", "NOTE"});
}

absl::Status ListTokens(Client& client, const Arguments& arguments) {
  return PrintAll(client, arguments, &Stub::ListTokens, v1::ListTokensRequest(),
                  [](const auto& page) { return page.tokens(); },
                  {"ID", "USER", "ROLE", "MAX PRIORITY", "MAX SLOTS", "CREATED", "REVOKED"});
}

absl::Status ListUsage(Client& client, const Arguments& arguments) {
  v1::GetUsageRequest request;
  if (!arguments.since.empty()) {
    ASSIGN_OR_RETURN(*request.mutable_since(), ParseSince(arguments.since));
  }
  ASSIGN_OR_RETURN(const v1::GetUsageResponse response, client.Call(&Stub::GetUsage, request));
  Table table({"USER", "GPU HOURS", "CPU SLOT HOURS", "STORED"});
  for (const v1::Usage& usage : response.users()) {
    if (arguments.json) Print(ToJson(usage));
    table.Add({usage.user(), absl::StrFormat("%.2f", usage.gpu_hours()),
               absl::StrFormat("%.2f", usage.cpu_slot_hours()), FormatBytes(usage.stored_bytes())});
  }
  if (!arguments.json) table.Flush();
  return absl::OkStatus();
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
