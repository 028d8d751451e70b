#include "worker/trainer/engine/verdict.h"

#include <algorithm>
#include <cmath>

namespace ballast {
namespace {

constexpr int kNone = -1;

// The backward pass meets parameters from the last to the first.
int FirstOverflow(const Buckets& buckets) {
  int first = kNone;
  for (const Bucket& bucket : buckets)
    first = std::max(first, bucket.FirstOverflow().value_or(kNone));
  return first;
}

}  // namespace

std::vector<int> WeightsOutOfRange(const Model& model, const Buckets& buckets, at::ScalarType type,
                                   Collectives& ranks) {
  std::vector<double> mine(model.parameters.size(), 0);
  for (const Bucket& bucket : buckets) {
    const at::Tensor in_range = bucket.Magnitudes().to(type).isfinite();
    for (int64_t i = 0; const Piece& piece : bucket.pieces()) {
      mine[piece.parameter] = in_range[i++].item<bool>() ? 0 : 1;
    }
  }
  const std::vector<std::vector<double>> all = ranks.Exchange(mine);
  std::vector<int> parameters;
  for (int index = 0; index < std::ssize(mine); ++index) {
    if (std::ranges::any_of(all, [&](const auto& flags) { return flags[index] != 0; })) {
      parameters.push_back(index);
    }
  }
  return parameters;
}

Verdict Judge(const Model& model, const Buckets& buckets, const Batch& batch, at::ScalarType type,
              const PassResult& mine, Collectives& ranks) {
  Verdict verdict;
  double squares = 0;
  for (const auto& theirs : ranks.Exchange({mine.loss_sum, mine.gradient_squares})) {
    verdict.loss += theirs[0] / static_cast<double>(batch.targets);
    squares += theirs[1];
  }
  verdict.gradient_norm = std::sqrt(squares);
  if (std::isfinite(verdict.loss) && std::isfinite(squares)) return verdict;

  // Only a failed try pays for finding out where.
  const std::vector<int> weights = WeightsOutOfRange(model, buckets, type, ranks);
  const auto found = ranks.Exchange(std::vector{
      static_cast<double>(mine.bad_unit.value_or(model.units())), 1.0 * FirstOverflow(buckets)});
  const auto forward = std::ranges::min_element(found, {}, [](const auto& row) { return row[0]; });
  const auto backward = std::ranges::max_element(found, {}, [](const auto& row) { return row[1]; });
  const int unit = static_cast<int>((*forward)[0]);
  const int parameter = static_cast<int>((*backward)[1]);

  const bool forward_failed = unit < model.units();
  verdict.kind = forward_failed ? Verdict::Kind::kBadForward : Verdict::Kind::kBadGradient;
  const auto rank = (forward_failed ? forward : backward) - found.begin();
  // One that is out of range does no harm until it is used, as in a rare token's embedding.
  const auto weight = std::ranges::find_if(weights, [&](int index) {
    return forward_failed && StageUses(model, unit, model.parameters[index]);
  });
  if (weight != weights.end()) {
    verdict.where = absl::StrCat("the weight ", model.parameters[*weight].name);
  } else if (forward_failed) {
    verdict.where = absl::StrCat("the output of ", model.UnitName(unit));
  } else if (parameter != kNone) {
    verdict.where = absl::StrCat("the gradient of ", model.parameters[parameter].name);
  } else {
    verdict.where = "the norm of the gradients";
    return verdict;
  }
  absl::StrAppend(&verdict.where, " on rank ", rank);
  return verdict;
}

}  // namespace ballast
