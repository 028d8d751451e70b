#include "worker/agent/keeper/log_pump.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <array>

#include "absl/time/clock.h"
#include "common/storage/rank_log.h"

namespace ballast {
namespace {

constexpr size_t kTailBytes = 64 << 10;
// The most that a pipe holds, unless root has raised the limit.
constexpr size_t kPipeBytes = 1 << 20;
// A flood waits, and leaves the shared storage to other jobs.
constexpr double kBytesPerSecond = 64 << 20;

}  // namespace

LogPump::LogPump(Fd pipe, Path log)
    : pipe_(std::move(pipe)),
      finish_(eventfd(0, EFD_CLOEXEC)),
      thread_(&LogPump::Pump, this, std::move(log)) {}

const std::string& LogPump::Finish() {
  eventfd_write(finish_.get(), 1);
  if (thread_.joinable()) thread_.join();
  return tail_;
}

void LogPump::Pump(Path log) {
  LogWriter writer(std::move(log));
  std::string buffer(kPipeBytes, '\0');
  for (bool last = false; !last;) {
    // The end of the pipe cannot be waited for: a process outside the rank may hold it.
    std::array<pollfd, 2> watched = {{{.fd = finish_.get(), .events = POLLIN, .revents = 0},
                                      {.fd = pipe_.get(), .events = POLLIN, .revents = 0}}};
    poll(watched.data(), watched.size(), -1);
    last = watched[0].revents != 0;
    if (watched[1].revents == 0) continue;
    const ssize_t got = read(pipe_.get(), buffer.data(), buffer.size());
    if (got <= 0) return;
    heard_ = true;
    const std::string_view data(buffer.data(), got);
    tail_ += data;
    if (tail_.size() > 2 * kTailBytes) tail_.erase(0, tail_.size() - kTailBytes);
    writer.Write(data);
    absl::SleepFor(absl::Seconds(static_cast<double>(got) / kBytesPerSecond));
  }
}

}  // namespace ballast
