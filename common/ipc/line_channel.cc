#include "common/ipc/line_channel.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "common/base/proto_json.h"

namespace ballast {
namespace {

constexpr size_t kMaxLineBytes = 16 << 20;

}  // namespace

absl::StatusOr<std::pair<LineChannel, Fd>> LineChannel::Pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return Errno("socketpair");
  }
  return std::pair(LineChannel(Fd(ends[0])), Fd(ends[1]));
}

absl::Status LineChannel::Send(const google::protobuf::Message& message) {
  const std::string line = ToJson(message) + "\n";
  for (std::string_view left = line; !left.empty();) {
    const ssize_t put = TEMP_FAILURE_RETRY(send(fd(), left.data(), left.size(), MSG_NOSIGNAL));
    if (put < 0) return Errno("send");
    left.remove_prefix(put);
  }
  return absl::OkStatus();
}

absl::StatusOr<LineChannel::Got> LineChannel::Next(google::protobuf::Message& message, bool wait) {
  size_t end = unread_.find('\n');
  while (end == std::string::npos) {
    if (unread_.size() > kMaxLineBytes) return Invalid("a message is longer than 16 MiB");
    std::array<char, 1 << 14> buffer;
    const ssize_t got =
        TEMP_FAILURE_RETRY(recv(fd(), buffer.data(), buffer.size(), wait ? 0 : MSG_DONTWAIT));
    if (got < 0 && errno == EAGAIN) return Got::kNothingYet;
    // Half a line from a process that died is no message.
    if (got <= 0) return Got::kClosed;
    unread_.append(buffer.data(), got);
    end = unread_.find('\n', unread_.size() - got);
  }
  message.Clear();
  const absl::Status parsed = FromJson(std::string_view(unread_).substr(0, end), message);
  unread_.erase(0, end + 1);
  RETURN_IF_ERROR(parsed);
  return Got::kMessage;
}

}  // namespace ballast
