#pragma once

#include <c10/core/Event.h>

#include <vector>

#include "absl/time/time.h"
#include "worker/trainer/base/torch.h"

namespace ballast {

// Adds up stretches of a device's time. A GPU runs behind the thread that feeds it,
// so there they are measured between events on its stream.
class WaitClock {
 public:
  explicit WaitClock(at::Device device) : device_(device) {}

  void Start() { Mark(); }
  void Stop();
  // The total since the last call. It waits for the device.
  absl::Duration Take();

 private:
  void Mark();

  at::Device device_;
  absl::Time started_;
  absl::Duration total_;
  // Starts and stops in turn. They are used again after each Take.
  std::vector<c10::Event> events_;
  size_t used_ = 0;
};

}  // namespace ballast
