#include "worker/trainer/engine/agent_link.h"

#include <atomic>
#include <csignal>

#include "common/base/log.h"
#include "common/storage/journal.h"

namespace ballast {

namespace {

using Got = LineChannel::Got;

std::atomic<bool> stop_wanted = false;

}  // namespace

absl::StatusOr<v1::RankCommand::Start> AgentLink::AwaitStart() {
  std::signal(SIGTERM, [](int) { stop_wanted = true; });
  v1::RankCommand command;
  RETURN_IF_ERROR(channel_.Receive(command).status());
  if (!command.has_start())
    return Invalid("Ranks are started by ballast-agent. Use `ballast run`.");
  leader_ = command.start().rank() == 0;
  return command.start();
}

int AgentLink::TakeRequests() {
  bool yield = false;
  for (v1::RankCommand command; channel_.Poll(command).value_or(Got::kClosed) == Got::kMessage;) {
    if (command.stop()) stop_wanted = true;
    yield = yield || command.yield();
  }
  return (stop_wanted ? kStop : 0) | (yield ? kYield : 0);
}

void AgentLink::AwaitClose() {
  for (v1::RankCommand command; channel_.Receive(command).value_or(Got::kClosed) != Got::kClosed;) {
  }
}

void AgentLink::Send(const v1::RankReport& report) {
  const std::scoped_lock lock(sending_);
  channel_.Send(report).IgnoreError();
}

void AgentLink::Announce(const v1::RankReport& report) {
  if (!leader_) return;
  if (report.has_progress() || report.has_event()) journal_ += JournalEntry(report);
  Send(report);
}

void AgentLink::Announce(const v1::Event& event) {
  if (leader_) Log(event.message());
  v1::RankReport report;
  *report.mutable_event() = event;
  Announce(report);
}

void AgentLink::Announce(v1::Event::Kind kind, int step, const std::string& message) {
  v1::Event event;
  event.set_kind(kind);
  event.set_step(step);
  event.set_message(message);
  Announce(event);
}

void AgentLink::ReportPeak(int64_t bytes) {
  if (bytes <= peak_bytes_) return;
  peak_bytes_ = bytes;
  v1::RankReport report;
  report.set_peak_memory_bytes(bytes);
  Send(report);
}

}  // namespace ballast
