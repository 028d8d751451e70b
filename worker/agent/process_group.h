#pragma once

#include <sys/types.h>

#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "common/line_channel.h"
#include "worker/agent/held_checkpoints.h"
#include "worker/agent/launcher.h"
#include "worker/agent/snapshot_store.h"
#include "worker/agent/watchdog.h"

namespace ballast {

// What the tasks of one node share.
struct NodeResources {
  ServerLink& link;
  Launcher& launcher;
  SnapshotStore& snapshots;
  std::string address;
  int64_t slot_memory_bytes = 0;
  Path oom_kill_counter;
};

// The processes of one task: an attempt's ranks, or the one that prepares or
// rescues a job. They stand and fall together.
class ProcessGroup {
 public:
  // Starts nothing yet. A group that never starts has ended. An attempt may have a group on several
  // nodes.
  ProcessGroup(v1::Task task, const NodeResources& node);
  ProcessGroup(const ProcessGroup&) = delete;

  // A failure to start is reported as the task's end.
  void Start();
  // Asks ranks to save and exit. A rescue is left to finish, and a preparation is killed.
  void Stop();
  // Passes on a request to yield, if `count` is higher than before.
  void Yield(int count);
  void Kill();

  // Reads messages, reaps the dead, ends the hung, and reports the end once no process is left.
  // Call it when a descriptor is readable or a child dies, and every Watchdog::kPeriod.
  void Service(absl::Time now);
  std::vector<int> descriptors() const;
  bool ended() const { return ended_; }

 private:
  struct Process {
    // 0 once reaped.
    pid_t pid = 0;
    std::optional<LineChannel> channel;
    Path log;
    // Ranks only.
    std::shared_ptr<RankActivity> activity;
    v1::RankExit exit;
  };

  absl::Status StartRanks();
  absl::Status StartRank(int index, const Fd& rendezvous);
  absl::Status StartProgram(const char* name, const char* log,
                            const google::protobuf::Message& request, std::vector<int> descriptors);
  void Read(Process& process);
  void Take(Process& process, v1::RankReport said);
  void Reap(Process& process, absl::Time now);
  void Watch(absl::Time now);
  void NoteOomKills();
  void End();
  void ReportMissedCheckpoints();
  int64_t Report(v1::Report report);
  int64_t Report(int rank, v1::RankReport said);

  v1::Task task_;
  const NodeResources& node_;
  std::vector<Process> processes_;
  Watchdog watchdog_;
  HeldCheckpoints checkpoints_;
  // Why the attempt has no snapshots although it wants them.
  absl::Status snapshot_room_;
  v1::Report::Ended outcome_;
  absl::Time kill_time_ = absl::InfiniteFuture();
  absl::Time watch_time_ = absl::InfinitePast();
  int64_t oom_kills_ = 0;
  absl::Time close_time_ = absl::InfiniteFuture();
  int yields_ = 0;
  int saved_step_ = 0;
  bool stopping_ = false;
  bool ended_ = false;
};

}  // namespace ballast
