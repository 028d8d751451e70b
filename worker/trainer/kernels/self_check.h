#pragma once

#include <string>

#include "worker/trainer/base/torch.h"

namespace ballast {

// Runs each fused kernel beside LibTorch's on small inputs of that type, on that device. Empty if
// they agree; otherwise what is wrong, for people.
std::string CheckFusedKernels(at::Device device, at::ScalarType type);

}  // namespace ballast
