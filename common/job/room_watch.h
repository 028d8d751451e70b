#pragma once

#include <cstdint>

#include "absl/time/time.h"

namespace ballast {

// A job goes back only with more room than it had, even if the estimate says that that was enough.
constexpr int64_t ClearlyMoreThan(int64_t room_bytes) { return room_bytes + (room_bytes / 10); }

// Says when a job that another process has crowded out may go back to its layout.
class RoomWatch {
 public:
  // Later attempts wait longer, so that a process which comes and goes causes few restarts.
  RoomWatch(int64_t wanted_bytes, int attempt)
      : wanted_bytes_(wanted_bytes), patience_(attempt * absl::Seconds(5)) {}

  // Whether there has been room at every look for long enough.
  bool Look(int64_t room_bytes, absl::Time now);
  // In case the request comes to nothing.
  void BeginAgain() { since_ = absl::InfiniteFuture(); }

 private:
  int64_t wanted_bytes_;
  absl::Duration patience_;
  absl::Time since_ = absl::InfiniteFuture();
};

}  // namespace ballast
