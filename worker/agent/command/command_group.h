#pragma once

#include <optional>

#include "common/ipc/line_channel.h"
#include "worker/agent/task/group.h"
#include "worker/agent/watch/script_watchdog.h"

namespace ballast {

// A command's ranks, each behind a keeper; or the keeper that prepares its job. Rank 0's starts
// first, and the rest once it has verified the checkpoint.
class CommandGroup final : public Group {
 public:
  CommandGroup(v1::Task task, const NodeResources& node);

  void Stop() override;
  void Follow(const v1::Task& task) override;
  void Kill() override;
  void Service(absl::Time now) override;
  std::vector<int> descriptors() const override;

 private:
  struct Keeper {
    int rank = 0;
    // 0 once reaped.
    pid_t pid = 0;
    std::optional<LineChannel> channel;
    // 0 until the command runs.
    pid_t command_pid = 0;
    bool suspended = false;
    // The rank's end is in the outcome.
    bool exited = false;
    bool killed = false;
    absl::Time kill_time = absl::InfiniteFuture();
  };

  void Launch() override;
  void StartKeepers(int count);
  absl::Status StartKeeper();
  // For `kind`, one of the command's setters.
  void TellAll(void (v1::KeeperCommand::*kind)(bool));
  // Ends a group whose commands do not all run yet. False if they do.
  bool CallOff();
  void Read(Keeper& keeper, absl::Time now);
  void Take(Keeper& keeper, const v1::KeeperReport& said, absl::Time now);
  void NoteExit(Keeper& keeper, v1::RankExit exit, absl::Time now);
  void Reap(Keeper& keeper, absl::Time now);
  void AnnounceLaunch();
  void Watch(absl::Time now);

  std::vector<Keeper> keepers_;
  Fd port_;
  ScriptWatchdog watchdog_;
  absl::Time terminate_time_ = absl::InfiniteFuture();
  absl::Time kill_time_ = absl::InfiniteFuture();
  int yields_ = 0;
  bool launched_ = false;
  bool stopping_ = false;
  bool terminating_ = false;
  bool killing_ = false;
  // A keeper died before its rank's processes had, so they are the agent's now.
  bool orphans_ = false;
};

}  // namespace ballast
