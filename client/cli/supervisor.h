// `ballast up` and `ballast down`: a server and an agent on this machine.
#pragma once

#include <optional>
#include <string>

#include "client/cli/home.h"
#include "common/storage/job_folder.h"

namespace ballast {

struct UpOptions {
  // Unset: the usual ports, or free ones if those are taken.
  std::optional<int> port;
  std::optional<int> http_port;
  std::optional<int> cpu_slots;
  std::string storage;
  std::string snapshot_memory;
  std::string cache_size = kDefaultCacheSize;
  std::vector<std::string> notify_hosts;
  // Empty to stay for good.
  std::string idle_timeout;
};

// Runs both, restarting either if it dies, until a signal or the idle timeout.
// Jobs are saved first, and go on at the next start.
absl::Status Up(const Home& home, const UpOptions& options);

// Signals the running Up, and waits until it is gone.
absl::Status Down(const Home& home);

}  // namespace ballast
