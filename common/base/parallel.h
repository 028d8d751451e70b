#pragma once

#include <algorithm>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/status/status.h"

namespace ballast {

// Calls `work` for each item, on up to `most_threads`, until one fails. Returns the first error.
template <typename Items, typename Work>
absl::Status InParallel(const Items& items, const Work& work, int most_threads = 4) {
  std::mutex mutex;
  auto next = items.begin();
  absl::Status status;
  const auto take_turns = [&] {
    std::unique_lock lock(mutex);
    while (status.ok() && next != items.end()) {
      const auto& item = *next++;
      lock.unlock();
      const absl::Status result = work(item);
      lock.lock();
      status.Update(result);
    }
  };
  {
    std::vector<std::jthread> threads;
    for (int more = std::min<int>(most_threads, std::ssize(items)) - 1; more > 0; --more) {
      threads.emplace_back(take_turns);
    }
    take_turns();
  }
  return status;
}

}  // namespace ballast
