#pragma once

#include <string>
#include <utility>

#include "common/base/files.h"
#include "google/protobuf/message.h"

namespace ballast {

// Where the programs that an agent starts find the socket to it.
inline constexpr int kChannelFd = 3;

// Protobuf messages as lines of JSON on a Unix socket. One thread may send
// while another receives.
class LineChannel {
 public:
  enum class Got : uint8_t { kMessage, kNothingYet, kClosed };

  // Both ends of a new socket: ours, and the one to give to a child.
  static absl::StatusOr<std::pair<LineChannel, Fd>> Pair();
  explicit LineChannel(Fd socket) : socket_(std::move(socket)) {}

  int fd() const { return socket_.get(); }

  absl::Status Send(const google::protobuf::Message& message);
  // Waits for the next message.
  absl::StatusOr<Got> Receive(google::protobuf::Message& message) { return Next(message, true); }
  absl::StatusOr<Got> Poll(google::protobuf::Message& message) { return Next(message, false); }

 private:
  absl::StatusOr<Got> Next(google::protobuf::Message& message, bool wait);

  Fd socket_;
  std::string unread_;
};

}  // namespace ballast
