#pragma once

#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <functional>
#include <memory>
#include <thread>

#include "absl/time/clock.h"
#include "common/base/files.h"

namespace ballast {

// The agent's threads for what may wait on a disk or a network. None is ever joined, so the main
// thread never waits for one.
class Background {
 public:
  void Run(std::function<void()> work) {
    ++running_;
    std::thread([this, work = std::move(work)]() mutable {
      std::exchange(work, nullptr)();
      Wake();
      --running_;
    }).detach();
  }

  // Readable after Wake, until Clear.
  int fd() const { return wake_.get(); }
  void Wake() const { eventfd_write(fd(), 1); }
  void Clear() const {
    eventfd_t ignored = 0;
    eventfd_read(fd(), &ignored);
  }

  bool stopping() const { return stopping_; }
  // Before what they use is destroyed. If one is stuck, the process ends here with `status`.
  void Stop(int status) {
    stopping_ = true;
    for (int tries = 0; running_ > 0; ++tries) {
      if (tries == 200) _exit(status);
      absl::SleepFor(absl::Milliseconds(10));
    }
  }

 private:
  Fd wake_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  std::atomic<int> running_ = 0;
  std::atomic<bool> stopping_ = false;
};

}  // namespace ballast
