// What a rank inherits from its agent, besides its log and its channel.
#pragma once

#include <atomic>
#include <cstdint>

namespace ballast {

// The bound socket for the ranks' rendezvous. Only rank 0 uses it.
inline constexpr int kRendezvousFd = 4;
// Shared memory that holds a RankActivity.
inline constexpr int kActivityFd = 5;
// Two snapshot slots, where the job has them.
inline constexpr int kFirstSlotFd = 6;

// What a rank is doing. Memory, unlike a message, is still exact after the rank
// has been stopped or killed.
struct RankActivity {
  // Counted by a side thread for as long as the process runs at all.
  std::atomic<int64_t> heartbeats;
  // Counted at each unit computed and each collective entered.
  std::atomic<int64_t> moves;
  std::atomic<int64_t> collectives;
  // An Attempt::Phase.
  std::atomic<int32_t> phase;
};

}  // namespace ballast
