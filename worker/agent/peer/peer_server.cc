#include "worker/agent/peer/peer_server.h"

#include <poll.h>
#include <sys/socket.h>

#include "common/base/units.h"

namespace ballast {
namespace {

constexpr int kMostConnections = 256;

bool IsReadable(int fd) {
  pollfd watched{.fd = fd, .events = POLLIN, .revents = 0};
  return poll(&watched, 1, /*timeout=*/200) > 0;
}

}  // namespace

PeerServer::PeerServer(Fd listener, Background& background, Handler handler)
    : listener_(std::move(listener)), background_(background), handler_(std::move(handler)) {
  background_.Run([this] { Listen(); });
}

void PeerServer::SetSecrets(std::map<std::string, std::string> by_job) {
  const std::scoped_lock lock(mutex_);
  secrets_ = std::move(by_job);
}

std::string PeerServer::SecretOf(const std::string& job) {
  const std::scoped_lock lock(mutex_);
  const auto found = secrets_.find(job);
  return found == secrets_.end() ? "" : found->second;
}

void PeerServer::Listen() {
  while (!background_.stopping()) {
    if (!IsReadable(listener_.get())) continue;
    const auto socket =
        std::make_shared<Fd>(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!socket->valid() || connections_ >= kMostConnections) {
      absl::SleepFor(absl::Milliseconds(10));
      continue;
    }
    ++connections_;
    background_.Run([this, socket] {
      Serve(std::move(*socket));
      --connections_;
    });
  }
}

void PeerServer::Serve(Fd socket) {
  absl::StatusOr<PeerChannel> channel =
      PeerChannel::Accept(std::move(socket), [&](const std::string& job) { return SecretOf(job); });
  if (!channel.ok()) return;
  const auto is_current = [&] {
    return !background_.stopping() && SecretOf(channel->job()) == channel->secret();
  };
  const Meter meter = [&](int64_t /*bytes*/) {
    last_used_ = absl::ToUnixMicros(SteadyNow());
    return is_current() ? absl::OkStatus() : absl::CancelledError("its task is over");
  };
  // One that has yet to show that it knows the secret may not idle.
  v1::PeerRequest request;
  while (channel->Receive(request).ok() && meter(0).ok() &&
         handler_(*channel, request, meter).ok()) {
    while (!IsReadable(channel->fd())) {
      if (!is_current()) return;
    }
  }
}

}  // namespace ballast
