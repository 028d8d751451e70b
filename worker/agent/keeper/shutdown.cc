#include "worker/agent/keeper/shutdown.h"

#include <algorithm>
#include <utility>

#include "worker/agent/watch/watchdog.h"

namespace ballast {
namespace {

using Action = Shutdown::Action;

constexpr absl::Time kNever = absl::InfiniteFuture();
// For a script that has said that it failed.
constexpr absl::Duration kTimeToExit = absl::Seconds(3);
// A cluster manager's SIGTERM may reach the command before it reaches us.
constexpr absl::Duration kSignalSpread = absl::Milliseconds(200);

}  // namespace

Action Shutdown::Ask(Request request, absl::Time now) {
  request_ = std::max(request_, request);
  if (!listens_) return Terminate(now);
  // The others cannot tell whether a save is under way.
  if (is_rank_0_) terminate_time_ = std::min(terminate_time_, now + kStorageDeadline);
  return request == Request::kStop ? Action::kAskToStop : Action::kAskToYield;
}

Action Shutdown::Stop(absl::Time now) {
  return request_ == Request::kStop ? Action::kNone : Ask(Request::kStop, now);
}

Action Shutdown::Yield(absl::Time now) {
  return listens_ && !is_rank_0_ ? Action::kNone : Ask(Request::kYield, now);
}

Action Shutdown::Terminate(absl::Time now) {
  if (stage_ != Stage::kRunning) return Action::kNone;
  stage_ = Stage::kTerminating;
  kill_time_ = std::min(kill_time_, now + grace_);
  return Action::kSigterm;
}

Action Shutdown::Kill() {
  return std::exchange(stage_, Stage::kKilling) == Stage::kKilling ? Action::kNone
                                                                   : Action::kSigkill;
}

Action Shutdown::OnSignal(absl::Time now) {
  signalled_ = signalled_ || !listens_;
  return Stop(now);
}

Action Shutdown::OnHello(bool listens, absl::Time now) {
  listens_ = listens;
  return request_ == Request::kNone ? Action::kNone : Ask(request_, now);
}

void Shutdown::OnReport(const v1::ScriptReport& report, absl::Time now) {
  const bool saving =
      report.has_save() || report.has_save_failed() || report.phase() == v1::Attempt::SAVING;
  if (saving && terminate_time_ != kNever) terminate_time_ = now + kStorageDeadline;
  const bool gives_up = report.save_failed().yield_called_off() || report.save_failed().blocking();
  if (gives_up && request_ != Request::kStop) {
    request_ = Request::kNone;
    terminate_time_ = kNever;
  }
  if (report.has_failure()) kill_time_ = std::min(kill_time_, now + kTimeToExit);
}

Action Shutdown::OnExited(bool by_sigterm, bool group_is_empty, absl::Time now) {
  if (stage_ == Stage::kKilling) return Action::kNone;
  exit_time_ = std::min(exit_time_, now);
  if (by_sigterm && request_ == Request::kStop) {
    signalled_ = true;
    Terminate(now);  // Starts the grace. There is no process left to signal.
  }
  // A shell dies of SIGTERM at once, while the script that it started is still saving.
  const bool waits = signalled_ ? !group_is_empty : by_sigterm && now < exit_time_ + kSignalSpread;
  return waits ? Action::kNone : Kill();
}

Action Shutdown::OnTick(absl::Time now) {
  if (now >= kill_time_) return Kill();
  return now >= terminate_time_ ? Terminate(now) : Action::kNone;
}

}  // namespace ballast
