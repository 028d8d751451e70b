#pragma once

#include <vector>

#include "absl/time/time.h"
#include "worker/agent/task/held_checkpoints.h"
#include "worker/agent/task/launcher.h"
#include "worker/agent/task/snapshot_store.h"

namespace ballast {

// After a rank that only lost a peer, how long to wait for the death behind it.
// Killing the rest at once could hide the culprit among our own victims.
inline constexpr absl::Duration kLostPeerGrace = absl::Seconds(3);

// What the tasks of one node share.
struct NodeResources {
  ServerLink& link;
  Launcher& launcher;
  SnapshotStore& snapshots;
  std::string address;
  int64_t slot_memory_bytes = 0;
  Path oom_kill_counter;
  bool allows_commands = false;
  // From a command's SIGTERM to its SIGKILL.
  absl::Duration stop_grace;
};

// For people; empty if this node sees that storage folder. An empty `wanted_id` stands for any.
std::string WhyUnseen(const Path& storage, const std::string& wanted_id);

// The processes of one task on this node. They stand and fall together. Making a group starts
// nothing, and one that never starts has ended.
class Group {
 public:
  Group(v1::Task task, const NodeResources& node);
  Group(const Group&) = delete;
  virtual ~Group() = default;

  // A failure to start is reported as the task's end.
  void Start();
  // Asks ranks to save and exit. A rescue is left to finish, and a preparation is killed.
  virtual void Stop() = 0;
  // Passes on what the server has asked since last time, besides the order.
  virtual void Follow(const v1::Task& task) = 0;
  virtual void Kill() = 0;

  // Reads messages, reaps the dead, ends the hung, and reports the end once no process is left.
  // Call it when a descriptor is readable or a child dies, and every Watchdog::kPeriod.
  virtual void Service(absl::Time now) = 0;
  virtual std::vector<int> descriptors() const = 0;
  bool ended() const { return ended_; }

 protected:
  virtual void Launch() = 0;
  // Blames the rank at `index`, and kills the rest.
  void FailToStart(int index, const absl::Status& status);
  void Hold(const v1::SavedCheckpoint& saved);
  void End();
  int64_t Report(v1::Report report);
  int64_t Report(int rank, v1::RankReport said);

  v1::Task task_;
  const NodeResources& node_;
  HeldCheckpoints checkpoints_;
  v1::Report::Ended outcome_;

 private:
  void ReportMissedCheckpoints();

  int saved_step_ = 0;
  bool ended_ = false;
};

}  // namespace ballast
