#include "common/job/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "common/base/status.h"

namespace ballast {
namespace {

double Cosine(double progress) { return (1 + std::cos(std::numbers::pi * progress)) / 2; }

double Factor(const v1::OptimizerSpec& spec, double done, double warmup, double total) {
  const auto above_floor = [&](double height) {
    return std::lerp(spec.min_learning_rate_ratio(), 1.0, height);
  };
  if (spec.schedule() == "warmup_stable_decay") {
    // In transformers this one alone warms up from the floor and not from 0.
    if (done < warmup) return above_floor(done / warmup);
    const double decay_start = total - spec.decay_steps();
    return above_floor(Cosine(std::max(0.0, done - decay_start) / spec.decay_steps()));
  }
  if (done < warmup) return done / warmup;
  const double progress = (done - warmup) / std::max(1.0, total - warmup);
  if (spec.schedule() == "linear") return above_floor(1 - progress);
  if (spec.schedule() == "cosine") return above_floor(Cosine(progress));
  if (spec.schedule() == "cosine_with_restarts") {
    return above_floor(Cosine(std::fmod(spec.cycles() * progress, 1.0)));
  }
  return 1;
}

// The steps before its rate first falls.
int64_t StepsUntilDecay(const v1::OptimizerSpec& spec, int64_t total) {
  if (spec.schedule() == "constant") return total;
  // A decay's first step is still at the peak.
  return std::min(
      total, 1 + (spec.has_decay_steps() ? total - spec.decay_steps() : WarmupSteps(spec, total)));
}

}  // namespace

int64_t WarmupSteps(const v1::OptimizerSpec& spec, int64_t total) {
  return std::max<int64_t>(
      spec.warmup_steps(),
      static_cast<int64_t>(std::ceil(spec.warmup_ratio() * static_cast<double>(total))));
}

int64_t StepsAtEqualRates(const v1::OptimizerSpec& a, int64_t total_a, const v1::OptimizerSpec& b,
                          int64_t total_b) {
  const bool warm_up_alike = a.learning_rate() == b.learning_rate() &&
                             WarmupSteps(a, total_a) == WarmupSteps(b, total_b) &&
                             LearningRate(a, 0, total_a) == LearningRate(b, 0, total_b);
  return warm_up_alike ? std::min(StepsUntilDecay(a, total_a), StepsUntilDecay(b, total_b)) : 0;
}

double LearningRate(const v1::OptimizerSpec& spec, int64_t done, int64_t total) {
  return spec.learning_rate() * Factor(spec, static_cast<double>(done),
                                       static_cast<double>(WarmupSteps(spec, total)),
                                       static_cast<double>(total));
}

absl::Status CheckSchedule(const v1::OptimizerSpec& spec, int64_t total) {
  const int64_t warmup = WarmupSteps(spec, total);
  if (!spec.has_decay_steps() || warmup + spec.decay_steps() <= total) return absl::OkStatus();
  return Invalid("optimizer.decay_steps is ", spec.decay_steps(), ", which with ", warmup,
                 " of warm-up is more than the job's ", total, " steps.");
}

}  // namespace ballast
