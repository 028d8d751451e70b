#pragma once

#include "ballast/v1/keeper.pb.h"
#include "worker/agent/task/group.h"

namespace ballast {

// A command's ranks, each behind a keeper; or the keeper that prepares its job. Rank 0's starts
// first, and the rest once it has verified the checkpoint.
class CommandGroup final : public Group {
 public:
  CommandGroup(v1::Task task, const NodeResources& node);

  void Follow(const v1::Task& task) override;

 private:
  // It only advances.
  enum class Stage : uint8_t { kLaunching, kRunning, kTerminating, kKilling };

  // One for each process.
  struct Keeper {
    // 0 until the command runs.
    pid_t command_pid = 0;
    SignsOfLife signs;
    bool suspended = false;
    // The rank's end is in the outcome.
    bool exited = false;
    bool killed = false;
    absl::Time kill_time = absl::InfiniteFuture();
  };

  void Launch() override;
  void Kill() override;
  void AskToStop() override;
  void AskToYield() override;
  bool ReadOne(int index, absl::Time now) override;
  void OnEnded(int index, absl::Time now) override;
  std::vector<SignsOfLife> Look() override;
  bool Advance(absl::Time now) override;

  void StartKeepers(int count);
  absl::Status StartKeeper();
  void AnnounceLaunch();
  // For `kind`, one of the command's setters. A group whose commands do not all run yet is ended.
  void Ask(void (v1::KeeperCommand::*kind)(bool));
  void TellAll(void (v1::KeeperCommand::*kind)(bool));
  void GrantSlots(int index, int64_t bytes);
  void NoteLife(int index, const v1::KeeperReport::Life& life);
  void NoteExit(int index, v1::RankExit exit, absl::Time now);

  std::vector<Keeper> keepers_;
  Fd port_;
  Stage stage_ = Stage::kLaunching;
  // The server knows the pids, which it is told even of a group that is being killed.
  bool announced_ = false;
  absl::Time terminate_time_ = absl::InfiniteFuture();
  // Rank 0 has reported a step, and has not said that the run is over.
  bool stepping_ = false;
  // A keeper died before its rank's processes had, so they are the agent's now.
  bool orphans_ = false;
  bool warned_of_room_ = false;
};

}  // namespace ballast
