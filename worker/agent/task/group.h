#pragma once

#include <vector>

#include "absl/time/time.h"
#include "common/ipc/line_channel.h"
#include "worker/agent/peer/peer_server.h"
#include "worker/agent/snapshots/copier.h"
#include "worker/agent/snapshots/snapshot_store.h"
#include "worker/agent/staging/transfers.h"
#include "worker/agent/task/held_checkpoints.h"
#include "worker/agent/task/launcher.h"
#include "worker/agent/watch/watchdog.h"

namespace ballast {

// What the tasks of one node share.
struct NodeResources {
  ServerLink& link;
  Launcher& launcher;
  SnapshotStore& snapshots;
  NodeStorage& storage;
  PeerServer& peers;
  Background& background;
  std::string address;
  // As in RankCommand.Start.
  int64_t slot_memory_bytes = 0;
  int64_t gpu_host_memory_bytes = 0;
  int gpu_host_cores = 0;
  int cores = 0;
  Path oom_kill_counter;
  bool allows_commands = false;
  // From a command's SIGTERM to its SIGKILL.
  absl::Duration stop_grace;
  // From the agent's own SIGTERM to the end of its machine.
  absl::Duration notice;
  // For a task's copies of snapshots. 0 allows none.
  std::optional<int64_t> copy_bytes_per_second;
};

// The processes of one task on this node. They stand and fall together. Making a group starts
// nothing, and one that never starts has ended.
class Group {
 public:
  Group(v1::Task task, const NodeResources& node, const HangTimeouts& timeouts);
  Group(const Group&) = delete;
  virtual ~Group() = default;

  // A failure to start is reported as the task's end.
  void Start();
  // Asks ranks to save and exit. A rescue is left to finish, and a preparation is killed.
  void Stop();
  // Passes on what the server has asked since last time, besides the order.
  virtual void Follow(const v1::Task& task);
  // Kills its processes. What they have saved is still uploaded, unless that fails.
  void Abort();
  // Likewise, but nobody waits for that.
  void Abandon();

  // Reads messages, reaps the dead, ends the hung, and reports the end once no process is left.
  // Call it when a descriptor is readable or a child dies, and every Watchdog::kPeriod.
  void Service(absl::Time now);
  std::vector<int> descriptors() const;
  bool ended() const { return phase_ == Phase::kEnded; }

 protected:
  struct Process {
    // 0 once reaped.
    pid_t pid = 0;
    std::optional<LineChannel> channel;
  };

  // What differs with the program. `index` is a place in processes_.
  virtual void Launch() = 0;
  virtual void Kill() = 0;
  virtual void AskToStop() = 0;
  virtual void AskToYield() = 0;
  // Takes one message from an open channel. False if there is none yet.
  virtual bool ReadOne(int index, absl::Time now) = 0;
  // It must Reap the process.
  virtual void OnEnded(int index, absl::Time now) = 0;
  // Empty while there is nothing to watch.
  virtual std::vector<SignsOfLife> Look() = 0;
  // At the end of each Service. False while the group must last, although no process is left.
  virtual bool Advance(absl::Time now) = 0;

  // Reads the process's last messages, and fills in its rank, exit code and signal.
  void Reap(int index, v1::RankExit& exit, absl::Time now);
  // Has the others killed, since this one has failed.
  void AbortAfter(const v1::RankExit& exit, absl::Time now);
  // Blames the next process, and kills the rest.
  void FailToStart(const absl::Status& status);
  void WarnOfNoSnapshots(const absl::Status& why);
  bool CopiesSnapshots() const { return copier_.has_value(); }
  void Hold(const v1::SavedCheckpoint& saved);
  int64_t Report(v1::Report report);
  int64_t Report(int rank, v1::RankReport said);

  v1::Task task_;
  const NodeResources& node_;
  std::vector<Process> processes_;
  Watchdog watchdog_;
  absl::Time kill_time_ = absl::InfiniteFuture();
  v1::Report::Ended outcome_;

 private:
  void Supervise(absl::Time now);
  void Read(int index, absl::Time now);
  void Watch(absl::Time now);
  // False, with the outcome saying why, if the task's folder is not where the server has it.
  bool SeesFolder();
  void LaunchWhenReady();
  void FailToStage(const absl::Status& status);
  // Once no process is left. False while files are still on their way.
  bool Drain();
  void PassOnTransfers();
  void End();
  void ReportMissedCheckpoints();
  int64_t Send(v1::Report report);

  // It only advances.
  enum class Phase : uint8_t { kNew, kStaging, kRunning, kDraining, kEnded };

  HeldCheckpoints checkpoints_;
  absl::Status snapshot_room_;
  std::optional<Transfers> transfers_;
  std::optional<SnapshotCopier> copier_;
  Phase phase_ = Phase::kNew;
  absl::Time watch_time_ = absl::InfinitePast();
  int saved_step_ = 0;
  // As often as the server has asked, and as the ranks have been.
  int yields_wanted_ = 0;
  int yields_ = 0;
  bool said_ready_ = false;
  bool stopping_ = false;
  bool aborted_ = false;
  bool abandoned_ = false;
};

}  // namespace ballast
