// Store: evaluations, and the results that follow from a job's rows.
#include "common/job/results.h"
#include "server/store/query.h"

namespace ballast {

void Store::PutEvaluation(const std::string& job_id, const v1::Evaluation& evaluation) {
  Query("INSERT OR REPLACE INTO evaluations VALUES (?, ?, ?)", job_id, evaluation.step(),
        evaluation)
      .exec();
}

std::vector<v1::Evaluation> Store::ListEvaluations(const std::string& job_id, int64_t from,
                                                   int limit) {
  return ParseAll<v1::Evaluation>(
      Query("SELECT record FROM evaluations WHERE job_id = ? AND step >= ? ORDER BY step LIMIT ?",
            job_id, from, limit));
}

int Store::FirstOfNewestEvaluations(const std::string& job_id, int count) {
  return static_cast<int>(NumberFrom(Query(
      "SELECT step FROM evaluations WHERE job_id = ? ORDER BY step DESC LIMIT ?", job_id, count)));
}

std::optional<double> Store::MeanLoss(const std::string& job_id) {
  auto& query = Query(
      "SELECT avg(loss) FROM (SELECT loss FROM steps WHERE job_id = ? ORDER BY step DESC LIMIT 20)",
      job_id);
  std::optional<double> mean;
  while (query.executeStep()) {
    if (!query.getColumn(0).isNull()) mean = query.getColumn(0).getDouble();
  }
  return mean;
}

v1::Results Store::ReadResults(const v1::Job& job) {
  // Losses on other validation files say nothing about the present ones.
  const int after = job.validation_changed_step();
  const auto evaluated = [&](std::string_view index, std::string_view order) {
    const int64_t step = NumberFrom(Query(
        absl::StrCat("SELECT step FROM steps INDEXED BY ", index,
                     " WHERE job_id = ? AND step > ? AND validation_loss IS NOT NULL ORDER BY ",
                     order, " LIMIT 1"),
        job.id(), after));
    return step == 0 ? std::nullopt : FirstOf(ListSteps(job.id(), step - 1, 1));
  };
  v1::Results results;
  if (const std::optional<v1::Step> last = evaluated("evaluated_steps", "step DESC")) {
    results.set_validation_loss(last->validation_loss());
    results.set_validation_step(last->step());
    if (last->logged().contains(kTokenAccuracy))
      results.set_token_accuracy(last->logged().at(kTokenAccuracy));
  }
  if (const std::optional<v1::Step> best = evaluated("best_steps", "validation_loss, step")) {
    results.set_best_validation_loss(best->validation_loss());
    results.set_best_step(best->step());
  }
  const v1::Evaluation first = FirstOf(ListEvaluations(job.id(), 0, 1)).value_or(v1::Evaluation());
  if (first.step() == 0 && first.has_loss() && after == 0)
    results.set_baseline_validation_loss(first.loss());
  if (const std::optional<double> mean = MeanLoss(job.id())) results.set_loss(*mean);
  return results;
}

v1::Comparison::Parting Store::FindParting(const v1::Job& first, const v1::Job& second) {
  const auto find = [&](std::string_view rest) {
    return static_cast<int32_t>(
        NumberFrom(Query(absl::StrCat("SELECT a.step FROM steps AS a CROSS JOIN steps AS b USING "
                                      "(step) WHERE a.job_id = ? AND b.job_id = ? AND a.step <= ? ",
                                      rest, " LIMIT 1"),
                         first.id(), second.id(), std::min(first.step(), second.step()))));
  };
  v1::Comparison::Parting parting;
  parting.set_first(first.id());
  parting.set_second(second.id());
  parting.set_last_common_step(find("ORDER BY a.step DESC"));
  if (const int step = find("AND (a.loss, a.grad_norm, a.learning_rate) != (b.loss, b.grad_norm, "
                            "b.learning_rate) ORDER BY a.step")) {
    parting.set_step(step);
  }
  return parting;
}

}  // namespace ballast
