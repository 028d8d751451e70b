#pragma once

#include <span>

#include "worker/trainer/base/torch.h"

namespace ballast {

// Copies contiguous tensors, end to end, into one stretch of host memory, again and again and
// beside training. The calls come in the order below, and never overlap.
class HostCopy {
 public:
  virtual ~HostCopy() = default;

  // On the training thread. The copy is of the tensors as the work queued so far leaves them.
  virtual void Begin() {}
  // On any thread. The first call also maps or pins the memory, which takes a while.
  virtual void Run() = 0;
  // On the training thread. The work queued after this may change the tensors.
  virtual void End() {}
};

}  // namespace ballast
