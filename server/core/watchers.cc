#include "server/core/watchers.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/units.h"

namespace ballast {

Watchers::Watcher::~Watcher() {
  const std::scoped_lock lock(all_.mutex_);
  all_.by_job_.erase(place_);
}

bool Watchers::Watcher::Await(absl::Duration timeout) {
  std::unique_lock lock(all_.mutex_);
  woken_.wait_for(lock, absl::ToChronoMilliseconds(timeout), [&] { return changed_; });
  return std::exchange(changed_, false);
}

bool Watchers::Watcher::Write(const std::function<bool()>& write) {
  const auto mark = [&](absl::Time since) {
    const std::scoped_lock lock(all_.mutex_);
    writing_since_ = since;
  };
  mark(SteadyNow());
  const bool written = write();
  mark(absl::InfiniteFuture());
  return written;
}

absl::StatusOr<std::unique_ptr<Watchers::Watcher>> Watchers::Add(const std::string& job,
                                                                 const std::string& user,
                                                                 std::function<void()> drop) {
  const std::scoped_lock lock(mutex_);
  const auto theirs = std::ranges::count_if(
      by_job_, [&](const auto& entry) { return entry.second->user_ == user; });
  if (theirs >= kMostForOneUser || by_job_.size() >= kMost) {
    return absl::ResourceExhaustedError(
        absl::StrCat("Too many jobs are being watched: the limit is ", kMostForOneUser,
                     " for each user and ", kMost, " in all. Poll with GetJob instead."));
  }
  auto watcher = std::make_unique<Watcher>(*this, user, std::move(drop));
  watcher->place_ = by_job_.emplace(job, watcher.get());
  return watcher;
}

void Watchers::Wake(const std::set<std::string>& jobs) {
  const std::scoped_lock lock(mutex_);
  for (const std::string& job : jobs) {
    for (auto [each, end] = by_job_.equal_range(job); each != end; ++each) {
      each->second->changed_ = true;
      each->second->woken_.notify_one();
    }
  }
}

void Watchers::DropStalled(absl::Time now) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [job, watcher] : by_job_) {
    if (now - watcher->writing_since_ > kLongestWrite) watcher->drop_();
  }
}

}  // namespace ballast
