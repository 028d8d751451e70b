#pragma once

#include <mutex>
#include <string>

#include "ballast/v1/rank.pb.h"
#include "common/ipc/line_channel.h"

namespace ballast {

// A rank's end of the socket to its agent. A rank dies with its agent, so a
// message that cannot be sent needs no handling. Send may be called from any thread.
class AgentLink {
 public:
  absl::StatusOr<v1::RankCommand::Start> AwaitStart();
  enum Request : uint8_t { kStop = 1, kYield = 2 };
  // What the agent has asked for. SIGTERM asks for a stop. A yield is given only once.
  int TakeRequests();
  void AwaitClose();

  void Send(const v1::RankReport& report);
  // For what all ranks know: only rank 0 sends it.
  void Announce(const v1::RankReport& report);
  // Also written to the log.
  void Announce(const v1::Event& event);
  void Announce(v1::Event::Kind kind, int step, const std::string& message);
  // Sends it if it has grown.
  void ReportPeak(int64_t bytes);

  // The step rows and events announced since the last call, as journal entries.
  std::string TakeJournal() { return std::exchange(journal_, {}); }

 private:
  LineChannel channel_{Fd(kChannelFd)};
  std::mutex sending_;
  std::string journal_;
  bool leader_ = false;
  int64_t peak_bytes_ = 0;
};

}  // namespace ballast
