#include "worker/agent/keeper/script_socket.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>

#include "common/base/proto_json.h"
#include "common/base/units.h"
#include "common/ipc/descriptors.h"
#include "common/rpc/rpc.h"
#include "worker/agent/keeper/environment.h"

namespace ballast {
namespace {

constexpr size_t kMaxLineBytes = 64 << 10;
constexpr size_t kMaxUnsentBytes = 1 << 20;
constexpr size_t kMostStrangers = 64;

void Flush(const Fd& socket, std::string& unsent) {
  if (unsent.empty()) return;
  const ssize_t put = send(socket.get(), unsent.data(), unsent.size(), MSG_NOSIGNAL);
  if (put > 0) unsent.erase(0, put);
  if (put < 0 && errno != EAGAIN) unsent.clear();
}

}  // namespace

absl::StatusOr<ScriptSocket> ScriptSocket::Open() {
  const std::string name = "ballast-" + RandomHex(16);
  Fd listener(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  name.copy(&address.sun_path[1], name.size());
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  if (!listener.valid() || bind(listener.get(), reinterpret_cast<sockaddr*>(&address), size) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    return Errno("the script's socket");
  }
  return ScriptSocket(std::move(listener), "@" + name);
}

void ScriptSocket::Accept(absl::Time now) {
  if (!listener_.valid()) return;
  Fd socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket.valid()) return;
  ucred peer{};
  socklen_t size = sizeof peer;
  // Any user can see an abstract name. Theirs do not use up the script's allowance.
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 || peer.uid != geteuid())
    return;
  lines_.Take(now);
  if (strangers_.size() == kMostStrangers) strangers_.pop_front();
  strangers_.push_back({.socket = std::move(socket)});
}

std::optional<absl::StatusOr<v1::ScriptReport>> ScriptSocket::Read(Connection& connection,
                                                                   absl::Time now) {
  std::string& unread = connection.unread;
  while (connection.socket.valid() && Allowed(now)) {
    const size_t end = unread.find('\n');
    if (end == std::string::npos && unread.size() <= kMaxLineBytes) {
      std::array<char, 1 << 14> buffer;
      const ssize_t got = recv(connection.socket.get(), buffer.data(), buffer.size(), 0);
      if (got < 0 && errno == EAGAIN) break;
      if (got <= 0) connection = {};
      if (got > 0) unread.append(buffer.data(), got);
      continue;
    }
    lines_.Take(now);
    const std::string line = unread.substr(0, end);
    unread.erase(0, line.size() + 1);
    if (std::exchange(connection.skipping, end == std::string::npos)) continue;
    if (line.size() > kMaxLineBytes) return Invalid("it is longer than 64 KiB");
    v1::ScriptReport said;
    if (absl::Status parsed = FromJson(line, said); !parsed.ok()) return parsed;
    return said;
  }
  return std::nullopt;
}

std::optional<absl::StatusOr<v1::ScriptReport>> ScriptSocket::Next(absl::Time now) {
  Flush(owner_.socket, owner_.unsent);
  if (auto said = Read(owner_, now)) {
    if (said->ok() && (*said)->has_hello()) return Invalid("`hello` may come only once");
    return said;
  }
  if (Allowed(now)) Accept(now);
  std::erase_if(strangers_, [](const Connection& each) { return !each.socket.valid(); });
  for (Connection& stranger : strangers_) {
    auto said = Read(stranger, now);
    if (!said) continue;
    if (!said->ok()) return said;
    if (!(*said)->has_hello()) return Invalid("it came before `hello`");
    const int version = (*said)->hello().version();
    if (version == kScriptProtocolVersion && !owner_.socket.valid()) {
      owner_ = std::exchange(stranger, {});
      return said;
    }
    v1::ScriptCommand refusal;
    refusal.set_refused(version == kScriptProtocolVersion
                            ? "This rank has a connection already."
                            : absl::StrCat("This node speaks version ", kScriptProtocolVersion,
                                           " of the script protocol, and not ", version, "."));
    Flush(stranger.socket, stranger.unsent = ToJson(refusal) + "\n");
    stranger = {};
  }
  return std::nullopt;
}

void ScriptSocket::Send(const v1::ScriptCommand& command) {
  // A script that has left this much unread will not miss the rest.
  if (!owner_.socket.valid() || owner_.unsent.size() > kMaxUnsentBytes) return;
  absl::StrAppend(&owner_.unsent, ToJson(command), "\n");
  Flush(owner_.socket, owner_.unsent);
}

void ScriptSocket::Send(const std::vector<int>& descriptors) {
  SendDescriptors(owner_.socket.get(), descriptors).IgnoreError();  // Then it has hung up.
}

void ScriptSocket::Drain() {
  Accept(SteadyNow());
  listener_ = Fd();
  // A process outside the rank may hold the other end, and must not keep us reading.
  shutdown(owner_.socket.get(), SHUT_RD);
  for (const Connection& stranger : strangers_) shutdown(stranger.socket.get(), SHUT_RD);
}

bool ScriptSocket::Watch(std::vector<pollfd>& watched, absl::Time now) {
  if (!Allowed(now)) return false;
  const auto watch = [&](const Fd& socket, int events) {
    watched.push_back({.fd = socket.get(), .events = static_cast<int16_t>(events), .revents = 0});
  };
  watch(listener_, POLLIN);
  watch(owner_.socket, owner_.unsent.empty() ? POLLIN : POLLIN | POLLOUT);
  for (const Connection& stranger : strangers_) watch(stranger.socket, POLLIN);
  return true;
}

}  // namespace ballast
