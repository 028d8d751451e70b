#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "ballast/v1/agent.pb.h"
#include "common/line_channel.h"

namespace ballast {

// What ranks need to know about the node.
struct NodeFacts {
  std::string address;
  int64_t slot_memory_bytes = 0;
};

// The processes of one task: an attempt's ranks, or the one that prepares a job.
// They stand and fall together, and die with the thread that made the group.
class ProcessGroup {
 public:
  using Reporter = std::function<void(v1::Report)>;

  // Starts nothing yet. A group that never starts has ended.
  ProcessGroup(v1::Task task, Reporter reporter)
      : task_(std::move(task)), reporter_(std::move(reporter)) {}

  // A failure to start is reported as the task's end.
  void Start(const NodeFacts& node);
  // Asks ranks to save and exit. A preparation has nothing to save, and is killed.
  void Stop();
  void Kill();

  // Reads messages, reaps the dead, and reports the end once no process is left.
  void Service(absl::Time now);
  // Service has work when one of these is readable, a child dies, or the deadline passes.
  std::vector<int> descriptors() const;
  absl::Time deadline() const { return kill_time_; }
  bool ended() const { return ended_; }

 private:
  struct Process {
    // 0 once reaped.
    pid_t pid = 0;
    std::optional<LineChannel> channel;
    Path log;
    v1::RankExit exit;
  };

  absl::Status StartRanks(const NodeFacts& node);
  absl::Status Launch(std::vector<std::string> arguments, const Path& log, const Fd& rendezvous);
  void Read(Process& process);
  void Reap(Process& process, absl::Time now);
  void ReportMissedCheckpoints();
  void Report(v1::Report report);

  v1::Task task_;
  Reporter reporter_;
  std::vector<Process> processes_;
  v1::Report::Ended exits_;
  absl::Time kill_time_ = absl::InfiniteFuture();
  int saved_step_ = 0;
  bool stopping_ = false;
  bool ended_ = false;
};

}  // namespace ballast
