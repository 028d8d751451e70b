// Store: finding jobs by name, by label and by result.
#include <cmath>
#include <nlohmann/json.hpp>
#include <regex>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/status.h"
#include "common/base/suggest.h"
#include "common/job/results.h"
#include "server/store/query.h"

namespace ballast {

namespace {

constexpr std::string_view kLabelPrefix = "labels.";
// Takes the key as its parameter.
constexpr std::string_view kFact = "(SELECT value FROM json_each(facts) WHERE key = ?)";

using SqlValue = std::variant<std::string, double, int64_t>;

// A query that is put together from a user's filters, whose text is only ever bound.
struct Clauses {
  template <typename... Values>
  void Add(std::string_view sql, const Values&... more) {
    absl::StrAppend(&text, " ", sql);
    (values.emplace_back(more), ...);
  }

  std::string text = "SELECT record FROM jobs WHERE 1";
  std::vector<SqlValue> values;
};

absl::Status AddCondition(const std::string& condition, Clauses& clauses) {
  static const std::regex kCondition(R"(\s*(.*?)\s*(<=|>=|<|>|=)\s*([^<>=]*))");
  std::smatch parts;
  double number = 0;
  if (condition.size() > 200 || !std::regex_match(condition, parts, kCondition) ||
      !absl::SimpleAtod(parts.str(3), &number) || std::isnan(number)) {
    return Invalid(
        "where: \"", condition,
        "\" is not a result, one of < <= > >= = and a number, as in validation_loss<1.2.");
  }
  if (!IsResultName(parts.str(1))) {
    return Invalid("where: \"", parts.str(1), "\" is no result. ",
                   Suggest(parts.str(1), ResultNames()));
  }
  clauses.Add(absl::StrCat("AND ", kFact, " ", parts.str(2), " ?"), parts.str(1), number);
  return absl::OkStatus();
}

absl::Status AddOrder(std::string_view order, Clauses& clauses) {
  clauses.Add("ORDER BY");
  const std::string_view direction = absl::ConsumePrefix(&order, "-") ? " DESC" : "";
  const std::string key(order);
  if (key == "name") {
    clauses.Add(absl::StrCat("name", direction, ","));
  } else if (IsResultName(key) || key.starts_with(kLabelPrefix)) {
    clauses.Add(absl::StrCat(kFact, direction, " NULLS LAST,"), key);
  } else if (!key.empty()) {
    std::vector<std::string> names = ResultNames();
    names.insert(names.end(), {"name", "labels.NAME", "logged.NAME"});
    return Invalid("Jobs cannot be sorted by \"", key, "\". ", Suggest(key, names));
  }
  clauses.Add("sequence DESC");
  return absl::OkStatus();
}

}  // namespace

std::string Store::FactsOf(const v1::Job& job) {
  nlohmann::json facts = ResultsOf(job);
  if (!job.sweep().empty()) facts["sweep"] = job.sweep();
  for (const auto& [name, value] : job.spec().labels()) {
    // Matched as text, and sorted as a number where it is one.
    facts["=" + name] = value;
    double number = 0;
    const bool is_number = absl::SimpleAtod(value, &number) && std::isfinite(number);
    facts[absl::StrCat(kLabelPrefix, name)] =
        is_number ? nlohmann::json(number) : nlohmann::json(value);
  }
  return facts.dump();
}

bool Store::NeedsSearch(const v1::ListJobsRequest& filter) {
  return !filter.labels().empty() || !filter.where().empty() || !filter.order_by().empty() ||
         !filter.sweep().empty();
}

absl::StatusOr<std::vector<std::pair<int64_t, v1::Job>>> Store::SearchJobs(
    const v1::ListJobsRequest& filter, int64_t skip, int limit) {
  if (filter.labels_size() + filter.where_size() > 64)
    return Invalid("There are more filters than the limit of 64.");
  Clauses clauses;
  if (filter.state() != v1::Job::STATE_UNSPECIFIED)
    clauses.Add("AND state = ?", std::string(v1::Job::State_Name(filter.state())));
  if (!filter.name().empty()) clauses.Add("AND name = ?", filter.name());
  if (!filter.user().empty()) clauses.Add("AND user = ?", filter.user());
  if (filter.has_since())
    clauses.Add("AND create_time >= ?", absl::ToUnixMicros(FromProto(filter.since())));
  if (filter.cause() != v1::Attempt::CAUSE_UNSPECIFIED) {
    clauses.Add("AND sequence IN (SELECT sequence FROM job_causes WHERE cause = ?)",
                std::string(v1::Attempt::Cause_Name(filter.cause())));
  }
  if (!filter.sweep().empty()) {
    ASSIGN_OR_RETURN(const std::string sweep, ResolveSweep(filter.sweep()));
    clauses.Add(absl::StrCat("AND ", kFact, " = ?"), "sweep", sweep);
  }
  for (const std::string& label : filter.labels()) {
    const std::vector<std::string> parts = absl::StrSplit(label, absl::MaxSplits('=', 1));
    clauses.Add(absl::StrCat("AND ", kFact), "=" + parts[0]);
    parts.size() == 1 ? clauses.Add("IS NOT NULL") : clauses.Add("= ?", parts[1]);
  }
  for (const std::string& condition : filter.where())
    RETURN_IF_ERROR(AddCondition(condition, clauses));
  RETURN_IF_ERROR(AddOrder(filter.order_by(), clauses));
  clauses.Add("LIMIT ? OFFSET ?", int64_t{limit}, skip);

  // Not cached, since filters combine without end.
  SQLite::Statement query(*db_, clauses.text);
  for (int index = 0; const SqlValue& value : clauses.values) {
    std::visit([&](const auto& each) { query.bind(++index, each); }, value);
  }
  std::vector<std::pair<int64_t, v1::Job>> jobs;
  for (const v1::JobRecord& record : ReadJobs(query)) jobs.emplace_back(++skip, record.job());
  return jobs;
}

absl::StatusOr<std::string> Store::ResolveJob(const std::string& word) {
  return Resolve("job", word);
}

absl::StatusOr<std::string> Store::ResolveSweep(const std::string& word) {
  return Resolve("sweep", word);
}

absl::StatusOr<std::string> Store::Resolve(const std::string& noun, const std::string& word) {
  constexpr size_t kMostShown = 5;
  // As in git: fewer would too often be a slip.
  constexpr size_t kLeastDigits = 4;
  const auto find = [&](std::string_view condition, const std::string& value) {
    return TextsFrom(Query(absl::StrCat("SELECT id FROM ", noun, "s WHERE ", condition,
                                        " ORDER BY sequence DESC LIMIT ", kMostShown + 1),
                           value));
  };
  const std::string digits(absl::StripPrefix(word, noun + "-"));
  std::vector<std::string> ids = find("id = ?", word);
  if (ids.empty()) ids = find("name = ?", word);
  if (ids.empty() && digits.size() >= kLeastDigits)
    ids = find("id >= ?1 AND id < ?1 || 'g'", absl::StrCat(noun, "-", digits));
  if (ids.size() == 1) return ids.front();
  if (ids.empty()) {
    return absl::NotFoundError(
        absl::StrCat("There is no ", noun, " \"", word, "\". `ballast ", noun, "s` lists them."));
  }
  if (ids.size() > kMostShown) ids.back() = "and more";
  return Invalid("\"", word, "\" could be several ", noun, "s: ", absl::StrJoin(ids, ", "),
                 ". Give the id.");
}

}  // namespace ballast
