#include "common/job_file/sweep.h"

#include <cmath>

#include "absl/strings/str_format.h"
#include "common/job/results.h"
#include "common/job/rules.h"
#include "common/job_file/yaml_reader.h"
#include "common/storage/checksum.h"

namespace ballast {

namespace {

using Range = v1::SweepSpec::Range;
using Ranges = google::protobuf::Map<std::string, Range>;

std::map<std::string, Range> InOrder(const Ranges& ranges) {
  return {ranges.begin(), ranges.end()};
}

void CheckRange(const std::string& at, const std::string& field, const Range& range, bool is_drawn,
                Rules& rules) {
  rules.Require(!field.starts_with("sweep") && field != "name", at, " cannot be swept.");
  if (!range.values().empty() || !is_drawn) {
    rules.Require(
        !range.values().empty() && !range.has_min() && !range.has_max() && !range.has_log(), at,
        " must be a list of values", is_drawn ? ", or have a min and a max." : ".");
    return;
  }
  rules.Require(range.has_min() && range.has_max() && range.min() < range.max(), at,
                " must be a list of values, or have a min below a max.");
  rules.Require(!range.log() || range.min() > 0, at, " needs a min above 0 for `log`.");
}

// It depends only on the seed, the field and the draw, so more trials leave the first as they were.
std::string Draw(const std::string& field, const Range& range, int seed, int number) {
  const double share =
      static_cast<double>(StableHash(absl::StrCat(field, "/", number), seed) >> 11) * 0x1p-53;
  if (!range.values().empty()) return range.values(static_cast<int>(share * range.values_size()));
  const bool is_whole = IsWholeNumberField(*v1::JobSpec::descriptor(), field);
  const double end = range.max() + (is_whole ? 1 : 0);
  const double value = range.log() ? range.min() * std::pow(end / range.min(), share)
                                   : std::lerp(range.min(), end, share);
  if (is_whole) return absl::StrFormat("%.0f", std::floor(value));
  // As few digits as tell a thousand draws apart.
  const double resolution = (range.log() ? value : range.max() - range.min()) / 100;
  const double digits =
      std::ceil(std::log10(std::max(std::abs(value), resolution) / resolution)) + 1;
  return absl::StrFormat("%.*g", static_cast<int>(std::clamp(digits, 3.0, 17.0)), value);
}

}  // namespace

absl::Status CompleteSweep(v1::SweepSpec& sweep) {
  if (!sweep.has_metric()) sweep.set_metric("validation_loss");
  if (!sweep.has_goal()) sweep.set_goal(sweep.metric() == kTokenAccuracy ? "max" : "min");
  Rules rules;
  rules.Require(!sweep.grid().empty() || !sweep.random().empty(),
                "sweep needs a `grid` or `random`, with a field in it.");
  double trials = sweep.random().empty() ? 1 : sweep.trials();
  for (const auto& [field, range] : InOrder(sweep.grid())) {
    CheckRange("sweep.grid." + field, field, range, /*is_drawn=*/false, rules);
    trials *= range.values_size();
  }
  for (const auto& [field, range] : InOrder(sweep.random())) {
    CheckRange("sweep.random." + field, field, range, /*is_drawn=*/true, rules);
    rules.Require(!sweep.grid().contains(field), "sweep.random.", field, " is in the grid too.");
  }
  rules.Require(sweep.has_trials() != sweep.random().empty(),
                "sweep.trials is the number of draws, and goes with sweep.random.");
  if (sweep.has_trials()) rules.AtLeast("sweep.trials", sweep.trials(), 1);
  rules.Require(trials <= kMostTrials, "sweep has ", trials, " trials, past the limit of ",
                kMostTrials, ".");
  rules.Require(IsResultName(sweep.metric()), "sweep.metric cannot be \"", sweep.metric(), "\". ",
                Suggest(sweep.metric(), ResultNames()));
  rules.OneOf("sweep.goal", sweep.goal(), {"min", "max"});
  if (!sweep.has_halving() || !rules.status().ok()) return rules.status();

  v1::SweepSpec::Halving& halving = *sweep.mutable_halving();
  if (!halving.has_factor()) halving.set_factor(3);
  rules.Between("sweep.halving.factor", halving.factor(), 2, 16);
  RETURN_IF_ERROR(rules.status());
  if (!halving.has_rounds()) {
    halving.set_rounds(1);
    while (std::pow(halving.factor(), halving.rounds() + 1) <= trials)
      halving.set_rounds(halving.rounds() + 1);
  }
  rules.Between("sweep.halving.rounds", halving.rounds(), 1, 8);
  return rules.status();
}

std::vector<std::map<std::string, std::string>> TrialsOf(const v1::SweepSpec& sweep) {
  std::vector<std::map<std::string, std::string>> trials(1);
  for (const auto& [field, range] : InOrder(sweep.grid())) {
    for (const auto& before : std::exchange(trials, {})) {
      for (const std::string& value : range.values()) trials.emplace_back(before)[field] = value;
    }
  }
  if (sweep.random().empty()) return trials;
  for (const auto& point : std::exchange(trials, {})) {
    for (int number = 0; number < sweep.trials(); ++number) {
      auto& trial = trials.emplace_back(point);
      for (const auto& [field, range] : sweep.random())
        trial[field] = Draw(field, range, sweep.seed(), number);
    }
  }
  return trials;
}

}  // namespace ballast
