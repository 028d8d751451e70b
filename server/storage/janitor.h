#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <set>
#include <string>
#include <thread>

namespace ballast {

// Does one chore for each job that it is told of, on a thread of its own, since shared storage
// may be slow. A job that is named again before its turn is seen to once.
class Janitor {
 public:
  explicit Janitor(std::function<void(const std::string& job)> chore);
  // Finishes what it was given.
  ~Janitor();

  void Add(const std::set<std::string>& jobs);

 private:
  void Work();

  std::function<void(const std::string&)> chore_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::set<std::string> jobs_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace ballast
