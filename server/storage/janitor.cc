#include "server/storage/janitor.h"

#include <utility>

namespace ballast {

Janitor::Janitor(std::function<void(const std::string&)> chore)
    : chore_(std::move(chore)), thread_(&Janitor::Work, this) {}

Janitor::~Janitor() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void Janitor::Add(const std::set<std::string>& jobs) {
  if (jobs.empty()) return;
  const std::scoped_lock lock(mutex_);
  jobs_.insert(jobs.begin(), jobs.end());
  changed_.notify_one();
}

void Janitor::Work() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closing_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    const std::set<std::string> jobs = std::exchange(jobs_, {});
    lock.unlock();
    for (const std::string& job : jobs) chore_(job);
  }
}

}  // namespace ballast
