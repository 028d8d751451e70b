#pragma once

#include "ballast/v1/rank.pb.h"
#include "common/line_channel.h"

namespace ballast {

// A rank's end of the socket to its agent. A rank dies with its agent, so a
// message that cannot be sent needs no handling.
class AgentLink {
 public:
  absl::StatusOr<v1::RankCommand::Start> AwaitStart();
  bool StopRequested();
  void AwaitClose();

  void Send(const v1::RankReport& report) { channel_.Send(report).IgnoreError(); }
  // For what all ranks know: only rank 0 sends it.
  void Announce(const v1::RankReport& report);
  // Also written to the log.
  void Announce(const v1::Event& event);
  void Warn(int step, const std::string& message);
  // Sends it if it has grown.
  void ReportPeak(int64_t bytes);

 private:
  LineChannel channel_{Fd(kChannelFd)};
  bool leader_ = false;
  bool stop_ = false;
  int64_t peak_bytes_ = 0;
};

}  // namespace ballast
