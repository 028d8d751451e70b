#pragma once

#include <memory>

#include "common/ipc/rank_process.h"
#include "common/job/room_watch.h"
#include "worker/agent/task/group.h"

namespace ballast {

// Ballast's own programs: an attempt's ranks, or the one that prepares or rescues a job.
class TrainerGroup final : public Group {
 public:
  TrainerGroup(v1::Task task, const NodeResources& node);

 private:
  // One for each process.
  struct Member {
    Path log;
    // Ranks only.
    std::shared_ptr<RankActivity> activity = {};
    v1::RankExit exit = {};
    // What it shares with its warm parent.
    int64_t inherited_bytes = 0;
  };

  void Launch() override;
  void Kill() override;
  void AskToStop() override;
  void AskToYield() override;
  bool ReadOne(int index, absl::Time now) override;
  void OnEnded(int index, absl::Time now) override;
  std::vector<SignsOfLife> Look() override;
  bool Advance(absl::Time now) override;

  absl::Status StartRanks();
  absl::Status StartRank(int index, const Fd& rendezvous);
  absl::Status StartProgram(const char* name, const Path& log,
                            const google::protobuf::Message& request, std::vector<int> descriptors);
  void Take(int index, v1::RankReport said);
  void NoteOomKills();
  // Of the node's memory, what other processes leave to this job.
  int64_t HostRoomBytes() const;

  std::vector<Member> members_;
  int64_t oom_kills_ = 0;
  RoomWatch room_{task_.wanted_room_bytes(), task_.train().attempt()};
  absl::Time close_time_ = absl::InfiniteFuture();
};

}  // namespace ballast
