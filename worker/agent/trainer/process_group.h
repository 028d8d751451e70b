#pragma once

#include <sys/types.h>

#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "common/ipc/line_channel.h"
#include "worker/agent/task/group.h"
#include "worker/agent/watch/watchdog.h"

namespace ballast {

// Ballast's own programs: an attempt's ranks, or the one that prepares or rescues a job.
class ProcessGroup final : public Group {
 public:
  ProcessGroup(v1::Task task, const NodeResources& node);

  void Stop() override;
  void Follow(const v1::Task& task) override;
  void Kill() override;
  void Service(absl::Time now) override;
  std::vector<int> descriptors() const override;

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

  void Launch() override;
  absl::Status StartRanks();
  absl::Status StartRank(int index, const Fd& rendezvous);
  absl::Status StartProgram(const char* name, const Path& log,
                            const google::protobuf::Message& request, std::vector<int> descriptors);
  void Read(Process& process);
  void Take(Process& process, v1::RankReport said);
  void Reap(Process& process, absl::Time now);
  void Watch(absl::Time now);
  void NoteOomKills();

  std::vector<Process> processes_;
  Watchdog watchdog_;
  // Why the attempt has no snapshots although it wants them.
  absl::Status snapshot_room_;
  absl::Time kill_time_ = absl::InfiniteFuture();
  absl::Time watch_time_ = absl::InfinitePast();
  int64_t oom_kills_ = 0;
  absl::Time close_time_ = absl::InfiniteFuture();
  int yields_ = 0;
  bool stopping_ = false;
};

}  // namespace ballast
