#include "worker/trainer/policy/divergence.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace ballast {
namespace {

constexpr int kRecentLosses = 25;
constexpr int kFewestLosses = 5;

// "row 7", "rows 2, 5 and 9".
std::string ListRows(const std::vector<RowLoss>& rows) {
  constexpr size_t kMostNamed = 20;
  std::vector<std::string> names;
  for (const RowLoss& each : std::span(rows).first(std::min(kMostNamed, rows.size()))) {
    names.push_back(absl::StrCat(each.row + 1));
  }
  if (rows.size() > kMostNamed) names.push_back(absl::StrCat(rows.size() - kMostNamed, " more"));
  if (names.size() == 1) return "row " + names.front();
  return absl::StrCat("rows ", absl::StrJoin(names.begin(), names.end() - 1, ", "), " and ",
                      names.back());
}

}  // namespace

std::optional<double> SpikeLimit(const v1::RecoverySpec& spec, const v1::TrainState& state) {
  if (!spec.has_spike_factor() || state.recent_losses_size() < kFewestLosses) return std::nullopt;
  std::vector<float> losses(state.recent_losses().begin(), state.recent_losses().end());
  std::ranges::sort(losses);
  const double median = losses[losses.size() / 2];
  return median > 0 ? std::optional(spec.spike_factor() * median) : std::nullopt;
}

void RememberLoss(double loss, v1::TrainState& state) {
  auto& losses = *state.mutable_recent_losses();
  if (losses.size() >= kRecentLosses) losses.erase(losses.begin());
  losses.Add(static_cast<float>(loss));
}

std::string NameOffendingRows(std::vector<RowLoss> batch, std::optional<double> limit) {
  std::ranges::sort(batch, {}, &RowLoss::row);
  std::vector<RowLoss> offenders = batch;
  std::erase_if(offenders, [&](const RowLoss& each) {
    return std::isfinite(each.loss) && !(limit && each.loss >= *limit);
  });
  if (offenders.empty()) {
    return absl::StrCat("No row stands out alone; the batch is ", ListRows(batch),
                        " of the training data.");
  }
  const bool all = offenders.size() == batch.size() && batch.size() > 1;
  return absl::StrCat("It comes from ", ListRows(offenders), " of the training data",
                      all ? ": the whole batch, so the weights are more likely at fault." : ".");
}

}  // namespace ballast
