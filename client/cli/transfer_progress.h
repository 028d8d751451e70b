#pragma once

#include <mutex>

#include "client/cli/output.h"
#include "common/base/units.h"
#include "common/storage/object_store.h"

namespace ballast {

// A line on standard error every two seconds, for a transfer that takes that long. Thread-safe.
class TransferProgress {
 public:
  // `total` is 0 if it is unknown.
  TransferProgress(std::string label, int64_t total) : label_(std::move(label)), total_(total) {}

  // It also tells `inner`.
  Meter Metering(Meter inner = [](int64_t /*bytes*/) { return absl::OkStatus(); }) {
    return [this, inner = std::move(inner)](int64_t bytes) {
      const std::scoped_lock lock(mutex_);
      done_ += bytes;
      if (SteadyNow() - shown_ >= absl::Seconds(2)) {
        shown_ = SteadyNow();
        WriteLine(stderr, absl::StrCat(label_, ": ", FormatBytes(done_),
                                       total_ > 0 ? " of " + FormatBytes(total_) : ""));
      }
      return inner(bytes);
    };
  }

 private:
  std::string label_;
  int64_t total_;
  std::mutex mutex_;
  int64_t done_ = 0;
  absl::Time shown_ = SteadyNow();
};

}  // namespace ballast
