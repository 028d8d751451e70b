#pragma once

#include <poll.h>

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "ballast/v1/script.pb.h"
#include "common/base/files.h"
#include "worker/agent/keeper/allowance.h"

namespace ballast {

// The socket that a rank's script connects to. Nothing here waits, and whatever the script
// sends or fails to read, the memory and time that it costs are bounded.
class ScriptSocket {
 public:
  static absl::StatusOr<ScriptSocket> Open();

  // For BALLAST_SOCKET.
  const std::string& name() const { return name_; }

  // The next message, or why a line was dropped; nothing if there is none, or none is allowed yet.
  // A `hello` has made its connection the rank's.
  std::optional<absl::StatusOr<v1::ScriptReport>> Next(absl::Time now);
  // To the rank's connection, if it has one.
  void Send(const v1::ScriptCommand& command);
  // Likewise, before anything else is sent.
  void Send(const std::vector<int>& descriptors);
  // Once the script is dead, what it wrote is read without delay, and nobody else is let in.
  void Drain();

  // Adds what to wait for. False if it is the allowance, so that only time will help.
  bool Watch(std::vector<pollfd>& watched, absl::Time now);

 private:
  struct Connection {
    Fd socket;
    std::string unread = {};
    std::string unsent = {};
    // The rest of a line that was too long.
    bool skipping = false;
  };

  ScriptSocket(Fd listener, std::string name)
      : listener_(std::move(listener)), name_(std::move(name)) {}

  void Accept(absl::Time now);
  std::optional<absl::StatusOr<v1::ScriptReport>> Read(Connection& connection, absl::Time now);
  bool Allowed(absl::Time now) { return !listener_.valid() || lines_.Has(now); }

  Fd listener_;
  std::string name_;
  Connection owner_;
  // Oldest first. They have not said `hello`.
  std::list<Connection> strangers_;
  Allowance lines_{2000, 20'000};
};

}  // namespace ballast
