#pragma once

#include <map>
#include <mutex>

#include "worker/agent/link/background.h"
#include "worker/agent/peer/peer_channel.h"

namespace ballast {

// Serves other agents, for the jobs that the server has given both a secret for. Thread-safe.
class PeerServer {
 public:
  // Answers one request. `meter` fails once the task is over. An error ends the connection.
  using Handler =
      std::function<absl::Status(PeerChannel&, const v1::PeerRequest&, const Meter& meter)>;

  // It serves until `background` stops.
  PeerServer(Fd listener, Background& background, Handler handler);

  void SetSecrets(std::map<std::string, std::string> by_job);
  // Empty if it has none.
  std::string SecretOf(const std::string& job);
  // When it last worked for another agent, on the steady clock.
  absl::Time last_used() const { return absl::FromUnixMicros(last_used_); }

 private:
  void Listen();
  void Serve(Fd socket);

  Fd listener_;
  Background& background_;
  Handler handler_;
  std::atomic<int> connections_ = 0;
  std::atomic<int64_t> last_used_ = 0;
  std::mutex mutex_;
  std::map<std::string, std::string> secrets_;
};

}  // namespace ballast
