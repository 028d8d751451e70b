#pragma once

#include <string>

#include "worker/trainer/base/torch.h"

namespace ballast {

// Listens on `address` only.
c10::intrusive_ptr<c10d::Backend> MakeGlooBackend(const c10::intrusive_ptr<c10d::Store>& store,
                                                  int rank, int ranks, const std::string& address,
                                                  std::chrono::milliseconds timeout);

}  // namespace ballast
