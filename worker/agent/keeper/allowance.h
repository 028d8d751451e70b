#pragma once

#include <algorithm>
#include <utility>

#include "absl/time/time.h"

namespace ballast {

// So many a second, after a burst.
class Allowance {
 public:
  Allowance(double rate, double burst) : rate_(rate), burst_(burst), left_(burst) {}

  bool Has(absl::Time now) {
    const double passed = absl::ToDoubleSeconds(now - std::exchange(counted_, now));
    left_ = std::min(burst_, left_ + (std::max(0.0, passed) * rate_));
    return left_ >= 1;
  }
  bool Take(absl::Time now) {
    if (!Has(now)) return false;
    --left_;
    return true;
  }

 private:
  double rate_;
  double burst_;
  double left_;
  absl::Time counted_ = absl::InfiniteFuture();
};

}  // namespace ballast
