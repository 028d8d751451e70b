// What counts as a spike in the loss, and how a diverged batch's rows are named. Pure.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ballast/v1/spec.pb.h"
#include "ballast/v1/state.pb.h"

namespace ballast {

// With recovery.on_divergence: skip, the job fails when this many batches in a row diverge.
inline constexpr int kMostDivergedInARow = 10;

// The loss from which the next step counts as diverged. None without
// recovery.spike_factor, and for the first few steps.
std::optional<double> SpikeLimit(const v1::RecoverySpec& spec, const v1::TrainState& state);
void RememberLoss(double loss, v1::TrainState& state);

struct RowLoss {
  // From 0, in the prepared data.
  int64_t row = 0;
  // NaN also where only its gradient is not finite.
  double loss = 0;
};

// A sentence that names the rows whose own loss is not finite or reaches `limit`;
// or, if none stands out, the batch's.
std::string NameOffendingRows(std::vector<RowLoss> batch, std::optional<double> limit);

}  // namespace ballast
