#include "worker/trainer/sharding/gloo_backend.h"

#include <sched.h>

#include <future>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

namespace ballast {

c10::intrusive_ptr<c10d::Backend> MakeGlooBackend(const c10::intrusive_ptr<c10d::Store>& store,
                                                  int rank, int ranks, const std::string& address,
                                                  std::chrono::milliseconds timeout) {
  const auto options = c10d::ProcessGroupGloo::Options::create(timeout);
  // The device's thread spins while a sender holds its socket's lock, so it must not preempt that
  // sender when it wakes. It inherits the policy of the thread that makes it.
  std::async(std::launch::async, [&] {
    const sched_param none{};
    sched_setscheduler(0, SCHED_BATCH, &none);
    options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname(address));
  }).get();
  return c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, ranks, options);
}

}  // namespace ballast
