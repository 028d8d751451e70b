// Store: step rows, and the summaries that plots are drawn from.
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "common/job/records.h"
#include "server/store/query.h"

namespace ballast {
namespace {

constexpr int kSummarySteps = 64;

// The columns of step_summaries after job_id, from rows of steps.
constexpr std::string_view kSummary =
    "max(step), count(*), total(loss), min(loss), max(loss), total(grad_norm), max(grad_norm), "
    "min(loss_scale), sum(overflows), sum(saved), avg(validation_loss), "
    "(SELECT nullif(json_group_object(key, mean), '{}') FROM (SELECT key, avg(value) AS mean "
    "FROM steps, json_each(logged) WHERE job_id = ?1 AND step > ?2 AND step <= ?3 GROUP BY key)), "
    "total(learning_rate), total(max(tokens, target_tokens)), total(seconds)";

}  // namespace

void Store::PutStep(const std::string& job_id, const v1::Step& step) {
  Query(
      "INSERT INTO steps VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0, ?, ?, ?, ?, ?) "
      "ON CONFLICT DO UPDATE SET validation_loss = ?12, logged = ?13, evaluation_seconds = ?17",
      job_id, step.step(), step.attempt(), step.loss(), step.grad_norm(), step.learning_rate(),
      step.loss_scale(), step.overflows(), step.target_tokens(), step.seconds(), step.end_time(),
      NullUnless(step.has_validation_loss(), step.validation_loss()),
      NullUnless(!step.logged().empty(), nlohmann::json(LoggedIn(step)).dump()), step.tokens(),
      step.rows_seen(), step.rows(), step.evaluation_seconds())
      .exec();
  if (step.step() % kSummarySteps == 0) Summarize(job_id, step.step());
}

void Store::PassSteps(const std::string& job_id, int after, int last) {
  if (last / kSummarySteps > after / kSummarySteps) Summarize(job_id, after + 1);
}

double Store::SecondsOfStepsAfter(const std::string& job_id, int step) {
  auto& query =
      Query("SELECT total(seconds + evaluation_seconds) FROM steps WHERE job_id = ? AND step > ?",
            job_id, step);
  double seconds = 0;
  while (query.executeStep()) seconds = query.getColumn(0).getDouble();
  return seconds;
}

void Store::DeleteStepsAfter(const std::string& job_id, int step) {
  for (const char* table : {"steps", "step_summaries", "evaluations"}) {
    Query(absl::StrCat("DELETE FROM ", table, " WHERE job_id = ? AND step > ?"), job_id, step)
        .exec();
  }
}

std::vector<v1::Step> Store::ListSteps(const std::string& job_id, int64_t after, int limit) {
  auto& query = Query("SELECT * FROM steps WHERE job_id = ? AND step > ? ORDER BY step LIMIT ?",
                      job_id, after, limit);
  std::vector<v1::Step> steps;
  while (query.executeStep()) {
    v1::Step& step = steps.emplace_back();
    step.set_step(query.getColumn("step"));
    step.set_attempt(query.getColumn("attempt"));
    step.set_loss(query.getColumn("loss"));
    step.set_grad_norm(query.getColumn("grad_norm"));
    step.set_learning_rate(query.getColumn("learning_rate"));
    step.set_loss_scale(query.getColumn("loss_scale"));
    step.set_overflows(query.getColumn("overflows"));
    step.set_target_tokens(query.getColumn("target_tokens"));
    step.set_tokens(query.getColumn("tokens"));
    step.set_rows_seen(query.getColumn("rows_seen"));
    step.set_rows(query.getColumn("batch_rows"));
    step.set_evaluation_seconds(query.getColumn("evaluation_seconds"));
    step.set_seconds(query.getColumn("seconds"));
    *step.mutable_end_time() = TimeIn(query.getColumn("end_time"));
    if (const auto loss = query.getColumn("validation_loss"); !loss.isNull()) {
      step.set_validation_loss(loss);
    }
    const auto logged = nlohmann::json::parse(query.getColumn("logged").getText("{}"));
    for (const auto& [name, value] : logged.items()) (*step.mutable_logged())[name] = value;
  }
  return steps;
}

void Store::MarkSaved(const std::string& job_id, int step) {
  Query("UPDATE steps SET saved = 1 WHERE job_id = ? AND step = ?", job_id, step).exec();
  Summarize(job_id, step);
}

void Store::Summarize(const std::string& job_id, int step) {
  const int64_t last = CeilDiv(step, kSummarySteps) * kSummarySteps;
  Query("DELETE FROM step_summaries WHERE job_id = ? AND step > ? AND step <= ?", job_id,
        last - kSummarySteps, last)
      .exec();
  Query(absl::StrCat(
            "INSERT INTO step_summaries SELECT ?1, ", kSummary,
            " FROM steps WHERE job_id = ?1 AND step > ?2 AND step <= ?3 HAVING count(*) > 0"),
        job_id, last - kSummarySteps, last)
      .exec();
}

Series Store::ReadSeries(const std::string& job_id, int64_t first, int64_t last, int points) {
  Series series{.width = std::max<int64_t>(1, CeilDiv(last - first + 1, points)), .points = {}};
  const bool coarse = series.width >= kSummarySteps / 2;
  if (coarse) series.width = CeilDiv(series.width, kSummarySteps) * kSummarySteps;
  // Points cover the same steps from one call to the next, so that a growing plot stands still.
  const int64_t after = (first - 1) / series.width * series.width;
  const int64_t summarized = coarse ? std::max(after, last / kSummarySteps * kSummarySteps) : after;
  auto& query = Query(
      "SELECT max(step), total(loss_sum) / sum(steps), min(loss_min), max(loss_max), "
      "total(grad_norm_sum) / sum(steps), max(grad_norm_max), min(loss_scale_min), "
      "sum(overflows), sum(saved), avg(validation_loss), total(learning_rate_sum) / sum(steps), "
      "nullif(total(tokens), 0) / total(seconds) FROM ("
      "SELECT * FROM step_summaries WHERE job_id = ?1 AND step > ?2 AND step <= ?3 UNION ALL "
      "SELECT job_id, step, 1, loss, loss, loss, grad_norm, grad_norm, loss_scale, overflows, "
      "saved, validation_loss, logged, learning_rate, max(tokens, target_tokens), seconds "
      "FROM steps WHERE job_id = ?1 AND step > ?3 AND step <= ?4) "
      "GROUP BY (step - 1) / ?5 ORDER BY 1",
      job_id, after, summarized, last, series.width);
  while (query.executeStep()) {
    Series::Point& point = series.points.emplace_back();
    for (int column = 0; std::optional<double>& value : point) {
      if (const auto cell = query.getColumn(column++); !cell.isNull()) value = cell.getDouble();
    }
  }
  auto& logged = Query(
      "SELECT key, (step - 1) / ?5, avg(value) FROM ("
      "SELECT step, logged FROM step_summaries WHERE job_id = ?1 AND step > ?2 AND step <= ?3 "
      "UNION ALL SELECT step, logged FROM steps WHERE job_id = ?1 AND step > ?3 AND step <= ?4), "
      "json_each(logged) WHERE logged IS NOT NULL GROUP BY 1, 2",
      job_id, after, summarized, last, series.width);
  while (logged.executeStep()) {
    auto& values = series.logged[logged.getColumn(0).getString()];
    values.resize(series.points.size());
    const auto first_step =
        static_cast<double>((logged.getColumn(1).getInt64() * series.width) + 1);
    const auto point = std::ranges::lower_bound(
        series.points, first_step, {}, [](const auto& each) { return each.front().value_or(0); });
    values.at(point - series.points.begin()) = logged.getColumn(2).getDouble();
  }
  return series;
}

}  // namespace ballast
