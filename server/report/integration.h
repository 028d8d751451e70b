// One ballast-integration process, which speaks to a tracker or a webhook through its library.
#pragma once

#include <stop_token>

#include "ballast/v1/report.pb.h"
#include "common/ipc/line_channel.h"
#include "common/job/environment.h"

namespace ballast {

// For the thread that made it, with which the process dies.
class Integration {
 public:
  Integration(std::string kind, Environment environment)
      : kind_(std::move(kind)), environment_(std::move(environment)) {}
  Integration(const Integration&) = delete;
  ~Integration() { End(); }

  // Starts the process if need be, and ends it after an error. It returns early once `stop` is
  // asked.
  v1::Receipt Deliver(const v1::Delivery& delivery, const std::stop_token& stop);

 private:
  absl::StatusOr<v1::Receipt> Exchange(const v1::Delivery& delivery, const std::stop_token& stop);
  void End();

  std::string kind_;
  Environment environment_;
  pid_t pid_ = 0;
  std::optional<LineChannel> channel_;
};

}  // namespace ballast
