// `ballast compare`: a column for each job.
#include <format>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/cli/page_link.h"
#include "common/base/proto_json.h"
#include "common/job/results.h"

namespace ballast {

namespace {

using Line = std::vector<std::string>;

Line LineOf(const v1::Comparison& comparison, const std::string& title,
            const std::function<std::string(const v1::Job&)>& cell) {
  Line line = {title};
  for (const v1::Job& job : comparison.jobs()) line.push_back(cell(job));
  return line;
}

// Those that any of the jobs has.
std::vector<Line> ResultLines(const v1::Comparison& comparison, bool exact) {
  std::vector<std::string> names = ResultNames();
  for (const v1::Job& job : comparison.jobs()) {
    for (const auto& [name, value] : ResultsOf(job)) {
      if (std::ranges::count(names, name) == 0) names.push_back(name);
    }
  }
  std::vector<Line> lines;
  for (const std::string& name : names) {
    const Line line = LineOf(comparison, name, [&](const v1::Job& job) -> std::string {
      const std::map<std::string, double> results = ResultsOf(job);
      if (!results.contains(name)) return "";
      if (name == "step" || name == "best_step") return absl::StrFormat("%.0f", results.at(name));
      return exact ? std::format("{}", results.at(name))
                   : absl::StrFormat("%.5g", results.at(name));
    });
    if (std::ranges::count(line, "") < comparison.jobs_size()) lines.push_back(line);
  }
  return lines;
}

std::vector<Line> SettingLines(const v1::Comparison& comparison) {
  std::vector<Line> lines;
  for (const v1::Comparison::Difference& difference : comparison.differences()) {
    Line& line = lines.emplace_back(1, difference.field());
    line.insert(line.end(), difference.values().begin(), difference.values().end());
  }
  return lines;
}

// With a line for each job that later ones may part from.
void PrintCsv(const v1::Comparison& comparison, std::vector<Line> lines) {
  for (int first = 0; first + 1 < comparison.jobs_size(); ++first) {
    Line& line = lines.emplace_back(comparison.jobs_size() + 1);
    line[0] = "parts_from." + comparison.jobs(first).id();
    for (int second = first + 1; second < comparison.jobs_size(); ++second) {
      const v1::Comparison::Parting& parting =
          comparison.partings((second * (second - 1) / 2) + first);
      if (parting.has_step()) line[second + 1] = absl::StrCat(parting.step());
    }
  }
  for (const Line& line : lines) {
    Print(absl::StrJoin(line, ",",
                        [](std::string* out, const std::string& cell) { *out += CsvCell(cell); }));
  }
}

std::string DescribeParting(const v1::Comparison::Parting& parting) {
  const std::string both = absl::StrCat(parting.first(), " and ", parting.second());
  if (parting.has_step()) return absl::StrCat(both, " part at step ", parting.step(), ".");
  if (parting.last_common_step() == 0) return both + " have no step in common yet.";
  return absl::StrCat(both, " are the same up to step ", parting.last_common_step(),
                      ", the last that both have.");
}

}  // namespace

absl::Status CompareJobs(Client& client, const Arguments& arguments) {
  v1::CompareJobsRequest request;
  for (const std::string& id : arguments.ids) request.add_ids(AsUtf8(id));
  ASSIGN_OR_RETURN(const v1::Comparison comparison,
                   client.Call(&Client::Stub::CompareJobs, request));
  if (arguments.json) {
    Print(ToJson(comparison));
    return absl::OkStatus();
  }
  std::vector<Line> lines = {
      LineOf(comparison, "id", [](const v1::Job& job) { return job.id(); }),
      LineOf(comparison, "name", [](const v1::Job& job) { return job.name(); }),
      LineOf(comparison, "state",
             [](const v1::Job& job) { return v1::Job::State_Name(job.state()); })};
  for (const std::vector<Line>& section :
       {ResultLines(comparison, arguments.csv), SettingLines(comparison)}) {
    if (!arguments.csv && !section.empty()) lines.emplace_back();
    lines.insert(lines.end(), section.begin(), section.end());
  }
  if (arguments.csv) {
    PrintCsv(comparison, lines);
    return absl::OkStatus();
  }
  Table table(lines.front());
  for (const Line& line : lines | std::views::drop(1)) table.Add(line);
  table.Flush();
  Print(comparison.differences().empty() ? "\nTheir settings are the same.\n" : "");
  for (const v1::Comparison::Parting& parting : comparison.partings())
    Print(DescribeParting(parting));
  const std::string query =
      absl::StrJoin(comparison.jobs(), "&",
                    [](std::string* out, const v1::Job& job) { *out += "ids=" + job.id(); });
  ASSIGN_OR_RETURN(const std::string link, LinkTo(client, "compare?" + query));
  Print("Curves: ", link);
  return absl::OkStatus();
}

}  // namespace ballast
