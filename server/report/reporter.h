// Takes what the database owes to trackers and webhooks to them. Nothing else waits for it.
#pragma once

#include <atomic>
#include <map>
#include <thread>

#include "server/core/core.h"

namespace ballast {

struct ReportOptions {
  // Each is a host, for its scheme's usual port, or HOST:PORT.
  std::vector<std::string> notify_hosts;
  Path tensorboard_folder;
  // A submitter's MLFLOW_ and WANDB_ variables go before the server's.
  bool trusts_submitters = false;

  // PERMISSION_DENIED unless the operator has allowed its host.
  absl::Status CheckWebhook(const std::string& url) const;
};

class Reporter {
 public:
  Reporter(Core& core, ReportOptions options);

 private:
  // One tracker's run, or one webhook. It has a thread and a process for as long as it is owed
  // news.
  struct Courier {
    std::atomic<bool> done = false;
    std::jthread thread;
  };

  void Dispatch(const std::stop_token& stop);
  void Launch(const std::string& key, std::function<void(const std::stop_token&)> errand);
  void Track(TrackerCursor cursor, const std::stop_token& stop);
  void Post(const Notification& notification, const std::stop_token& stop);
  void Warn(const std::string& job_id, const std::string& message);

  Core& core_;
  ReportOptions options_;
  std::map<std::string, Courier> couriers_;
  // Last, so that it ends first.
  std::jthread dispatcher_;
};

}  // namespace ballast
