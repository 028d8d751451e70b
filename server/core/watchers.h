#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace ballast {

// The clients that follow jobs. Each is woken only for its own. Thread-safe.
class Watchers {
 public:
  static constexpr int kMostForOneUser = 128;
  static constexpr int kMost = 1024;
  // A client that takes no message for this long is dropped.
  static constexpr absl::Duration kLongestWrite = absl::Seconds(30);

  class Watcher {
   public:
    Watcher(Watchers& all, std::string user, std::function<void()> drop)
        : all_(all), user_(std::move(user)), drop_(std::move(drop)) {}
    ~Watcher();

    // Whether the job has changed since the last call. True at first.
    bool Await(absl::Duration timeout);
    // Runs `write` under the deadline.
    bool Write(const std::function<bool()>& write);

   private:
    friend Watchers;

    Watchers& all_;
    std::string user_;
    std::function<void()> drop_;
    std::multimap<std::string, Watcher*>::iterator place_;
    std::condition_variable woken_;
    bool changed_ = true;
    absl::Time writing_since_ = absl::InfiniteFuture();
  };

  // `drop` must make a blocked write return. RESOURCE_EXHAUSTED past the limits.
  absl::StatusOr<std::unique_ptr<Watcher>> Add(const std::string& job, const std::string& user,
                                               std::function<void()> drop);
  void Wake(const std::set<std::string>& jobs);
  void DropStalled(absl::Time now);

 private:
  std::mutex mutex_;
  std::multimap<std::string, Watcher*> by_job_;
};

}  // namespace ballast
