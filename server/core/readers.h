#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "common/base/files.h"
#include "server/store/store.h"

namespace ballast {

// Logs the error, and returns it as UNAVAILABLE.
absl::Status DatabaseFailed(const SQLite::Exception& error);

// A few read-only connections, so that one slow query holds up no other. Thread-safe.
class Readers {
 public:
  explicit Readers(Path database) : database_(std::move(database)) {}

  // All at once, so that a server which is short of descriptors later can still answer.
  absl::Status Open();
  absl::Status Read(const std::function<absl::Status(Store&)>& query);

 private:
  Path database_;
  std::mutex mutex_;
  std::condition_variable freed_;
  // Null for one that has failed, until it is next needed.
  std::vector<std::unique_ptr<Store>> idle_;
};

}  // namespace ballast
