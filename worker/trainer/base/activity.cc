#include "worker/trainer/base/activity.h"

#include <thread>

#include "common/ipc/rank_process.h"
#include "common/ipc/shared_memory.h"

namespace ballast {
namespace {

constexpr std::chrono::milliseconds kHeartbeat(100);

std::shared_ptr<RankActivity> activity = std::make_shared<RankActivity>();

}  // namespace

absl::Status ShareActivity() {
  ASSIGN_OR_RETURN(const auto page, MapSharedMemory(kActivityFd, sizeof(RankActivity)));
  activity = std::reinterpret_pointer_cast<RankActivity>(page);
  std::thread([] {
    for (;; std::this_thread::sleep_for(kHeartbeat)) ++activity->heartbeats;
  }).detach();
  return absl::OkStatus();
}

void EnterPhase(v1::Attempt::Phase phase) {
  activity->phase = phase;
  NoteMove();
}

void NoteMove() { ++activity->moves; }

void EnterCollective() {
  ++activity->collectives;
  NoteMove();
}

}  // namespace ballast
