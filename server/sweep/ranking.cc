#include "server/sweep/ranking.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/job/results.h"

namespace ballast {

namespace {

std::optional<double> ValueOf(const v1::Sweep& sweep, const v1::Job& job) {
  const std::map<std::string, double> results = ResultsOf(job);
  const auto found = results.find(sweep.metric());
  return found == results.end() ? std::nullopt : std::optional(found->second);
}

// Lower is better.
double CostOf(const v1::Sweep& sweep, std::optional<double> value) {
  if (!value) return HUGE_VAL;
  return sweep.goal() == "max" ? -*value : *value;
}

}  // namespace

v1::Sweep Standings(const v1::SweepRecord& record, const FindTrial& find) {
  v1::Sweep sweep = record.sweep();
  for (v1::Sweep::Trial& trial : *sweep.mutable_trials()) {
    const v1::JobRecord* found = find(trial.job_id());
    if (found == nullptr) continue;
    trial.set_state(found->job().state());
    trial.set_step(found->job().step());
    if (const std::optional<double> value = ValueOf(sweep, found->job())) trial.set_value(*value);
  }
  std::ranges::stable_sort(*sweep.mutable_trials(), {}, [&](const v1::Sweep::Trial& trial) {
    const bool succeeded = trial.state() == v1::Job::SUCCEEDED;
    const bool dropped_out = trial.state() == v1::Job::FAILED ||
                             trial.state() == v1::Job::CANCELLED ||
                             trial.state() == v1::Job::STATE_UNSPECIFIED;
    return std::tuple(
        dropped_out, !succeeded,
        succeeded || trial.lost_round() == 0 ? INT32_MIN : -trial.lost_round(),
        CostOf(sweep, trial.has_value() ? std::optional(trial.value()) : std::nullopt));
  });
  const v1::Sweep::Trial& first = sweep.trials(0);
  if (first.state() == v1::Job::SUCCEEDED && first.has_value())
    sweep.set_best_job_id(first.job_id());
  return sweep;
}

std::vector<std::string> Losers(const v1::SweepRecord& record, std::vector<const v1::Job*> racing) {
  std::ranges::stable_sort(racing, {}, [&](const v1::Job* job) {
    return CostOf(record.sweep(), ValueOf(record.sweep(), *job));
  });
  std::vector<std::string> losers;
  for (size_t place = std::max<size_t>(1, racing.size() / record.factor()); place < racing.size();
       ++place)
    losers.push_back(racing[place]->id());
  return losers;
}

int64_t PauseDivisor(const v1::SweepRecord& record) {
  const int rounds_left = record.sweep().rounds() - record.sweep().round() + 1;
  return rounds_left > 0 ? std::llround(std::pow(record.factor(), rounds_left)) : 0;
}

}  // namespace ballast
