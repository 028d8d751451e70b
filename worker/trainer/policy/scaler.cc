#include "worker/trainer/policy/scaler.h"

#include <algorithm>

#include "common/job/spec.h"

namespace ballast {

v1::Scaler StartingScaler(const v1::JobSpec& spec, const v1::Scaler& saved) {
  const bool scaled = spec.training().precision() == "fp16";
  v1::Scaler scaler = scaled ? saved : v1::Scaler();
  if (!scaled) {
    scaler.set_scale(1);
  } else if (saved.scale() == 0) {
    scaler.set_scale(spec.loss_scale().initial());
  } else {
    scaler.set_scale(std::max(saved.scale(), spec.loss_scale().minimum()));
  }
  return scaler;
}

std::optional<double> LowerScale(const v1::LossScaleSpec& spec, double scale) {
  if (scale <= spec.minimum()) return std::nullopt;
  return std::max(scale / 2, spec.minimum());
}

v1::Scaler NextScaler(const v1::LossScaleSpec& spec, v1::Scaler scaler, bool overflowed) {
  const auto change_to = [&](double scale) {
    scaler.set_scale(scale);
    scaler.set_steps_since_change(0);
    scaler.set_overflows_since_change(0);
  };
  scaler.set_steps_since_change(scaler.steps_since_change() + 1);
  if (overflowed) {
    scaler.set_clean_steps(0);
    scaler.set_overflows_since_growth(scaler.overflows_since_growth() + 1);
    scaler.set_overflows_since_change(scaler.overflows_since_change() + 1);
    const double share =
        static_cast<double>(scaler.overflows_since_change()) / scaler.steps_since_change();
    if (scaler.overflows_since_growth() >= spec.hysteresis() && share >= spec.tolerance()) {
      change_to(LowerScale(spec, scaler.scale()).value_or(scaler.scale()));
    }
    return scaler;
  }
  scaler.set_clean_steps(scaler.clean_steps() + 1);
  if (scaler.clean_steps() >= spec.growth_interval()) {
    scaler.set_clean_steps(0);
    scaler.set_overflows_since_growth(0);
    change_to(std::min(2 * scaler.scale(), kMaxLossScale));
  }
  return scaler;
}

}  // namespace ballast
