#include "server/report/integration.h"

#include <sys/socket.h>
#include <unistd.h>

#include <csignal>

#include "common/base/status.h"
#include "common/base/units.h"
#include "common/ipc/process.h"

namespace ballast {

v1::Receipt Integration::Deliver(const v1::Delivery& delivery, const std::stop_token& stop) {
  const absl::StatusOr<v1::Receipt> answer = Exchange(delivery, stop);
  v1::Receipt receipt = answer.value_or(v1::Receipt());
  if (!answer.ok()) receipt.set_error(answer.status().message());
  if (!receipt.error().empty() || delivery.is_last()) End();
  return receipt;
}

absl::StatusOr<v1::Receipt> Integration::Exchange(const v1::Delivery& delivery,
                                                  const std::stop_token& stop) {
  if (!channel_) {
    ASSIGN_OR_RETURN(auto ends, LineChannel::Pair());
    const timeval patience = absl::ToTimeval(absl::Minutes(5));
    for (const int option : {SO_SNDTIMEO, SO_RCVTIMEO})
      setsockopt(ends.first.fd(), SOL_SOCKET, option, &patience, sizeof patience);
    ASSIGN_OR_RETURN(pid_, Spawn({.arguments = {SiblingProgram("ballast-integration"), kind_},
                                  .descriptors = {{STDIN_FILENO, ends.second.get()},
                                                  {STDOUT_FILENO, ends.second.get()}},
                                  .own_session = true,
                                  .environment = EntriesOf(environment_)}));
    channel_ = std::move(ends.first);
  }
  const std::stop_callback interrupt(stop, [fd = channel_->fd()] { shutdown(fd, SHUT_RDWR); });
  RETURN_IF_ERROR(channel_->Send(delivery));
  v1::Receipt receipt;
  ASSIGN_OR_RETURN(const LineChannel::Got got, channel_->Receive(receipt));
  if (got != LineChannel::Got::kMessage)
    return absl::UnavailableError("its library gave no answer");
  return receipt;
}

void Integration::End() {
  channel_.reset();
  if (pid_ == 0) return;
  // With whatever its library has started.
  kill(-pid_, SIGKILL);
  kill(pid_, SIGKILL);
  WaitFor(std::exchange(pid_, 0));
}

}  // namespace ballast
