#include "worker/trainer/engine/evaluator.h"

#include <cmath>
#include <numeric>

#include "common/base/status.h"
#include "worker/trainer/model/template_tokens.h"

namespace ballast {

namespace {

struct Totals {
  double loss = 0;
  double hits = 0;
  double targets = 0;
};

absl::StatusOr<Totals> SumOver(const TokenFile& file, Range rows, int64_t batch_size,
                               Stepper& stepper) {
  Totals totals;
  for (int64_t first = rows.begin; first < rows.end; first += batch_size) {
    std::vector<int64_t> some(std::min(batch_size, rows.end - first));
    std::iota(some.begin(), some.end(), first);
    ASSIGN_OR_RETURN(const Batch batch, Batch::Locate(file, some));
    ASSIGN_OR_RETURN(const PassResult result, stepper.Infer(batch));
    totals.loss += result.loss_sum;
    totals.hits += static_cast<double>(result.hits);
    totals.targets += static_cast<double>(batch.targets);
  }
  return totals;
}

// Collective. Each row's likeliest next token.
absl::StatusOr<std::vector<int32_t>> NextTokens(const std::vector<std::vector<int32_t>>& rows,
                                                Stepper& stepper, Collectives& ranks) {
  ASSIGN_OR_RETURN(const PassResult result, stepper.Infer(Batch::ToContinue(rows)));
  std::vector<double> mine(result.predictions.begin(), result.predictions.end());
  mine.resize(rows.size(), -1);
  std::vector<int32_t> tokens;
  for (const std::vector<double>& theirs : ranks.Exchange(mine)) {
    std::ranges::copy_if(theirs, std::back_inserter(tokens), [](double id) { return id >= 0; });
  }
  return tokens;
}

}  // namespace

absl::StatusOr<std::optional<Evaluator>> Evaluator::Open(const v1::Assignment& job) {
  const v1::Plan& plan = job.plan();
  if (!plan.has_validation() && !plan.has_prompts()) return std::nullopt;
  Evaluator evaluator(job);
  if (plan.has_validation()) {
    ASSIGN_OR_RETURN(evaluator.validation_, TokenFile::Open(plan.validation()));
  }
  if (plan.has_prompts()) {
    ASSIGN_OR_RETURN(evaluator.vocabulary_, Vocabulary::Of(job.spec(), plan, ReadFile));
  }
  return evaluator;
}

absl::StatusOr<v1::Evaluation> Evaluator::Run(int step, Stepper& stepper,
                                              Collectives& ranks) const {
  v1::Evaluation evaluation;
  evaluation.set_step(step);
  RETURN_IF_ERROR(Measure(stepper, evaluation));
  RETURN_IF_ERROR(Complete(stepper, ranks, evaluation));
  return evaluation;
}

absl::Status Evaluator::Measure(Stepper& stepper, v1::Evaluation& evaluation) const {
  if (!validation_) return absl::OkStatus();
  auto sources = validation_->set().sources();
  if (sources.empty()) sources.Add()->set_rows(validation_->rows());
  Totals all;
  for (Range rows; const v1::TokenSet::Source& source : sources) {
    rows = {.begin = rows.end, .end = rows.end + source.rows()};
    ASSIGN_OR_RETURN(const Totals some,
                     SumOver(*validation_, rows, job_->spec().training().batch_size(), stepper));
    if (!source.name().empty() && std::isfinite(some.loss)) {
      (*evaluation.mutable_source_losses())[source.name()] = some.loss / some.targets;
    }
    all = {.loss = all.loss + some.loss,
           .hits = all.hits + some.hits,
           .targets = all.targets + some.targets};
  }
  if (!std::isfinite(all.loss)) return absl::OkStatus();
  evaluation.set_loss(all.loss / all.targets);
  evaluation.set_token_accuracy(all.hits / all.targets);
  return absl::OkStatus();
}

// Each token takes a whole forward pass, which works for any model, however it is sharded.
absl::Status Evaluator::Complete(Stepper& stepper, Collectives& ranks,
                                 v1::Evaluation& evaluation) const {
  const auto& prompts = job_->plan().prompts().prompts();
  const std::vector<int32_t> stops = StopTokens(job_->plan());
  std::vector<std::vector<int32_t>> completions(prompts.size());
  std::vector<int> open(prompts.size());
  std::iota(open.begin(), open.end(), 0);
  for (int made = 0; made < job_->spec().training().sample_tokens() && !open.empty(); ++made) {
    std::vector<std::vector<int32_t>> rows;
    for (const int index : open) {
      auto& row = rows.emplace_back(prompts[index].ids().begin(), prompts[index].ids().end());
      row.insert(row.end(), completions[index].begin(), completions[index].end());
    }
    ASSIGN_OR_RETURN(const std::vector<int32_t> tokens, NextTokens(rows, stepper, ranks));
    for (size_t place = 0; const int index : std::exchange(open, {})) {
      const int32_t token = tokens.at(place++);
      if (std::ranges::count(stops, token) > 0) continue;
      completions[index].push_back(token);
      open.push_back(index);
    }
  }
  for (int index = 0; index < prompts.size(); ++index) {
    v1::Sample& sample = *evaluation.add_samples();
    sample.set_prompt(prompts[index].text());
    sample.set_completion(vocabulary_.Decode(completions[index]));
    sample.set_truncated(std::ranges::count(open, index) > 0);
  }
  return absl::OkStatus();
}

}  // namespace ballast
