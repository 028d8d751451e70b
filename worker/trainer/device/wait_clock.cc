#include "worker/trainer/device/wait_clock.h"

#include "absl/time/clock.h"
#include "common/base/units.h"

namespace ballast {
namespace {

// A long evaluation or a wait for the disk has no Take of its own.
constexpr size_t kMostEvents = 1 << 14;

}  // namespace

void WaitClock::Mark() {
  started_ = SteadyNow();
  if (device_.is_cpu()) return;
  if (used_ == kMostEvents) total_ = Take();
  // This flag is the one that keeps times.
  if (used_ == events_.size())
    events_.emplace_back(device_.type(), c10::EventFlag::BACKEND_DEFAULT);
  events_[used_++].record(c10::impl::VirtualGuardImpl(device_.type()).getStream(device_));
}

void WaitClock::Stop() {
  if (device_.is_cpu()) total_ += SteadyNow() - started_;
  Mark();
}

absl::Duration WaitClock::Take() {
  if (used_ > 0) events_[used_ - 1].synchronize();
  for (size_t i = 0; i + 1 < used_; i += 2) {
    total_ += absl::Milliseconds(events_[i].elapsedTime(events_[i + 1]));
  }
  used_ = 0;
  return std::exchange(total_, absl::ZeroDuration());
}

}  // namespace ballast
