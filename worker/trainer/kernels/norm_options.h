#pragma once

namespace ballast {

struct NormOptions {
  double epsilon = 0;
  // Added to each weight, in fp32.
  double offset = 0;
};

}  // namespace ballast
