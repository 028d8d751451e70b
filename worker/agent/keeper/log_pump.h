#pragma once

#include <atomic>
#include <string>
#include <thread>

#include "common/base/files.h"

namespace ballast {

// Copies a pipe into a bounded log, on a thread of its own, since storage may be slow.
class LogPump {
 public:
  LogPump(Fd pipe, Path log);
  ~LogPump() { Finish(); }

  // Whether anything has come since the last call.
  bool TakeHeard() { return heard_.exchange(false); }
  // Copies what is in the pipe now, and returns the log's end, even if it could not be written.
  const std::string& Finish();

 private:
  void Pump(Path log);

  Fd pipe_;
  Fd finish_;
  std::atomic<bool> heard_ = false;
  std::string tail_;
  std::thread thread_;
};

}  // namespace ballast
