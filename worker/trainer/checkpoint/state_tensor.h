#pragma once

#include <string>

#include "worker/trainer/base/torch.h"

namespace ballast {

// One rank's piece of a tensor that checkpoints hold. `data` is a view of the
// live state, of any type: savers and loaders assume nothing about it.
struct StateTensor {
  // KIND/PARAMETER.
  std::string name;
  at::Tensor data;
  // Where it starts in the whole, flattened tensor.
  int64_t begin = 0;
};

}  // namespace ballast
