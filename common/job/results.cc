#include "common/job/results.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace ballast {

const std::vector<std::string>& ResultNames() {
  static const std::vector<std::string> kNames = {"validation_loss",
                                                  "best_validation_loss",
                                                  "best_step",
                                                  "baseline_validation_loss",
                                                  kTokenAccuracy,
                                                  "loss",
                                                  "step"};
  return kNames;
}

bool IsResultName(const std::string& name) {
  return name.starts_with(kLoggedPrefix) || std::ranges::count(ResultNames(), name) > 0;
}

std::map<std::string, double> ResultsOf(const v1::Job& job) {
  const v1::Results& results = job.results();
  std::map<std::string, double> all = {{"step", job.step()}};
  if (results.has_validation_loss()) all["validation_loss"] = results.validation_loss();
  if (results.has_best_validation_loss()) {
    all["best_validation_loss"] = results.best_validation_loss();
    all["best_step"] = results.best_step();
  }
  if (results.has_baseline_validation_loss()) {
    all["baseline_validation_loss"] = results.baseline_validation_loss();
  }
  if (results.has_token_accuracy()) all[kTokenAccuracy] = results.token_accuracy();
  if (results.has_loss()) all["loss"] = results.loss();
  for (const auto& [name, value] : job.logged()) {
    if (name != kTokenAccuracy) all[absl::StrCat(kLoggedPrefix, name)] = value;
  }
  return all;
}

std::string DescribeResults(const v1::Results& results) {
  std::vector<std::string> parts;
  if (results.has_validation_loss()) {
    std::string& text =
        parts.emplace_back(absl::StrFormat("validation loss %.4f (", results.validation_loss()));
    text += results.best_step() == results.validation_step()
                ? "its best"
                : absl::StrFormat("best %.4f at step %d", results.best_validation_loss(),
                                  results.best_step());
    if (results.has_baseline_validation_loss()) {
      absl::StrAppendFormat(&text, "; baseline %.4f", results.baseline_validation_loss());
    }
    text += ")";
  } else if (results.has_baseline_validation_loss()) {
    parts.push_back(
        absl::StrFormat("baseline validation loss %.4f", results.baseline_validation_loss()));
  }
  if (results.has_token_accuracy()) {
    parts.push_back(absl::StrFormat("token accuracy %.1f%%", 100 * results.token_accuracy()));
  }
  if (results.has_loss())
    parts.push_back(absl::StrFormat("mean training loss %.4f", results.loss()));
  return absl::StrJoin(parts, ", ");
}

std::string DescribeOutcome(const v1::Sweep& sweep) {
  if (sweep.best_job_id().empty())
    return absl::StrCat("No trial has succeeded with a ", sweep.metric(), ".");
  const v1::Sweep::Trial& best = sweep.trials(0);
  return absl::StrFormat("The best job is %s, with a %s of %.4f: %s.", best.job_id(),
                         sweep.metric(), best.value(),
                         absl::StrJoin(std::map(best.settings().begin(), best.settings().end()),
                                       ", ", absl::PairFormatter("=")));
}

std::string FormatLoss(bool present, double loss) {
  return present ? absl::StrFormat("%.4f", loss) : "";
}

}  // namespace ballast
