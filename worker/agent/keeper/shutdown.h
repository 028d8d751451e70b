// When a command is asked to save, sent SIGTERM and killed. Pure: each event returns what to do.
//
// The stage only advances. A request to stop is never taken back; one to yield is, if the save
// fails. A command that does not listen can only be sent SIGTERM.
#pragma once

#include <cstdint>

#include "absl/time/time.h"
#include "ballast/v1/script.pb.h"

namespace ballast {

class Shutdown {
 public:
  enum class Stage : uint8_t { kRunning, kTerminating, kKilling };
  enum class Request : uint8_t { kNone, kYield, kStop };
  enum class Action : uint8_t { kNone, kAskToYield, kAskToStop, kSigterm, kSigkill };

  // `grace` is the time from SIGTERM to SIGKILL.
  Shutdown(bool is_rank_0, absl::Duration grace) : is_rank_0_(is_rank_0), grace_(grace) {}

  // The agent's commands.
  Action Stop(absl::Time now);
  Action Yield(absl::Time now);
  Action Terminate(absl::Time now);
  Action Kill();
  // A cluster manager's SIGTERM, which the command has had too.
  Action OnSignal(absl::Time now);

  Action OnHello(bool listens, absl::Time now);
  void OnReport(const v1::ScriptReport& report, absl::Time now);
  void OnSigtermDelivered() { signalled_ = true; }
  // Again and again once the command's own process has exited, until the answer is to kill the
  // rest.
  Action OnExited(bool by_sigterm, bool group_is_empty, absl::Time now);
  Action OnTick(absl::Time now);

  Stage stage() const { return stage_; }
  Request request() const { return request_; }
  bool listens() const { return listens_; }
  // Whether SIGTERM reached the command, so that its exit status says nothing.
  bool signalled() const { return signalled_; }

 private:
  Action Ask(Request request, absl::Time now);

  bool is_rank_0_;
  absl::Duration grace_;
  Stage stage_ = Stage::kRunning;
  Request request_ = Request::kNone;
  bool listens_ = false;
  bool signalled_ = false;
  absl::Time terminate_time_ = absl::InfiniteFuture();
  absl::Time kill_time_ = absl::InfiniteFuture();
  absl::Time exit_time_ = absl::InfiniteFuture();
};

}  // namespace ballast
