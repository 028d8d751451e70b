#include "tests/simulator/kernels/lanes.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <format>
#include <mutex>
#include <unordered_map>

#include "tests/simulator/runtime/machine.h"
#include "tests/simulator/runtime/memory.h"

uint3 threadIdx;
uint3 blockIdx;

namespace ballast::simulator {
namespace {

constexpr int kWarp = 32;
constexpr int kMostLanes = 1024;
// Not a power of two, so that the stacks' tops fall in different lines of the cache.
constexpr size_t kStackBytes = (32 << 10) + 320;

// swapcontext makes a system call each time, and a step switches a hundred million times.
[[gnu::naked]] void Switch(void** /*saved_stack*/, void* /*next_stack*/) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

enum class Stop : uint8_t { kEnd, kShuffle, kBarrier };

struct Lane {
  void* stack = nullptr;
  Stop stop = Stop::kEnd;
  // In turn, since one lane may offer its next before another has taken its last.
  std::array<float, 2> offered = {};
  int shuffles = 0;
};

// The lane that last wrote an address, and two that have read it, since the last barrier.
struct Users {
  int writer = -1;
  std::array<int, 2> readers = {-1, -1};
};

std::mutex one_launch;
alignas(64) char stacks[kMostLanes][kStackBytes];
std::array<Lane, kMostLanes> lanes;
void* scheduler_stack = nullptr;

struct Block {
  const KernelBody& body;
  const Launch& launch;
  const std::vector<Use>& uses;
  void (*lane)(void**);
  int warp_end = 0;
  std::unordered_map<const void*, Users> users = {};
}* block = nullptr;

// To the next lane of the warp, and from its last to the scheduler.
void Yield(Stop stop) {
  Lane& lane = lanes[threadIdx.x];
  lane.stop = stop;
  const bool last = static_cast<int>(++threadIdx.x) == block->warp_end;
  Switch(&lane.stack, last ? scheduler_stack : lanes[threadIdx.x].stack);
}

[[noreturn]] void LaneMain() {
  while (true) {
    lanes[threadIdx.x].shuffles = 0;
    block->lane(block->launch.arguments);
    Yield(Stop::kEnd);
  }
}

void StartLanes(int count) {
  for (int i = 0; i < count; ++i) {
    if (lanes[i].stack != nullptr) continue;
    // What Switch pops, then the slot where a caller would have left its return address.
    void** top = reinterpret_cast<void**>(std::end(stacks[i]));
    top[-2] = reinterpret_cast<void*>(&LaneMain);
    lanes[i].stack = static_cast<void*>(top - 8);
  }
}

void CheckAlike(int begin, int end) {
  for (int i = begin; i < end; ++i) {
    if (lanes[i].stop == lanes[begin].stop) continue;
    Fault(std::format("in {}, lanes {} and {} do not reach the same barrier or shuffle",
                      block->body.name, begin, i));
  }
}

void RunBlock(int count) {
  do {
    if (!block->users.empty()) block->users.clear();
    for (int begin = 0; begin < count; begin += kWarp) {
      block->warp_end = std::min(count, begin + kWarp);
      do {
        threadIdx.x = begin;
        Switch(&scheduler_stack, lanes[begin].stack);
        CheckAlike(begin, block->warp_end);
      } while (lanes[begin].stop == Stop::kShuffle);
    }
    CheckAlike(0, count);
  } while (lanes[0].stop == Stop::kBarrier);
}

void Trace(const void* address, size_t bytes, bool writes) {
  const char* at = static_cast<const char*>(address);
  if (block == nullptr || (at >= stacks[0] && at < std::end(stacks[kMostLanes - 1]))) return;
  const bool given = std::ranges::any_of(block->uses, [&](const Use& use) {
    const char* begin = static_cast<const char*>(use.begin);
    return begin <= at && at + bytes <= begin + use.bytes && (use.writes || !writes);
  });
  const std::string& name = block->body.name;
  if (!given && AllocationAt(address)) {
    Fault(std::format("{} {} outside the memory that it was given", name,
                      writes ? "writes" : "reads"));
  }
  const int lane = static_cast<int>(threadIdx.x);
  Users& users = block->users[address];
  for (const int other :
       {users.writer, writes ? users.readers[0] : -1, writes ? users.readers[1] : -1}) {
    if (other < 0 || other == lane) continue;
    Fault(std::format("in {}, lanes {} and {} race: no barrier parts a write from another use",
                      name, other, lane));
  }
  if (writes) {
    users.writer = lane;
  } else if (users.readers[0] != lane) {
    users.readers = {lane, users.readers[0]};
  }
}

}  // namespace

void RunKernel(const KernelBody& body, const Launch& launch, const std::vector<Use>& uses,
               double bytes) {
  const int count = static_cast<int>(launch.block.x);
  if (launch.block.y * launch.block.z * launch.grid.y * launch.grid.z != 1) {
    Fault(body.name + " is launched in more than one dimension, which is not simulated");
  }
  if (count > body.most_lanes) Fault(body.name + " is launched with more lanes than its bounds");
  Enqueue(launch.stream, body.name, uses, {.bytes = bytes});
  if (TheMachine().dry) {
    for (const Use& use : uses) {
      if (use.writes && use.bytes > 0 && use.bytes <= kMostDryBytes) {
        std::memset(const_cast<void*>(use.begin), 0, use.bytes);
      }
    }
    return;
  }
  if (body.name == TheMachine().broken_kernel) return;
  const std::scoped_lock lock(one_launch);
  StartLanes(count);
  Block running{.body = body, .launch = launch, .uses = uses, .lane = body.lane};
  block = &running;
  for (blockIdx.x = 0; blockIdx.x < launch.grid.x; ++blockIdx.x) {
    if (blockIdx.x + 1 == launch.grid.x) running.lane = body.traced_lane;
    RunBlock(count);
  }
  block = nullptr;
}

// -fsanitize-coverage=trace-loads,trace-stores calls these.
#define BALLAST_TRACE(bytes)                                                         \
  extern "C" void __sanitizer_cov_load##bytes(void* at) { Trace(at, bytes, false); } \
  extern "C" void __sanitizer_cov_store##bytes(void* at) { Trace(at, bytes, true); }

BALLAST_TRACE(1)
BALLAST_TRACE(2)
BALLAST_TRACE(4)
BALLAST_TRACE(8)
BALLAST_TRACE(16)

}  // namespace ballast::simulator

void __syncthreads() { ballast::simulator::Yield(ballast::simulator::Stop::kBarrier); }

float __shfl_xor_sync(unsigned mask, float value, int apart) {
  namespace sim = ballast::simulator;
  if (mask != 0xFFFFFFFF) sim::Fault("a shuffle among part of a warp is not simulated");
  const unsigned lane = threadIdx.x;
  const int turn = sim::lanes[lane].shuffles++ % 2;
  sim::lanes[lane].offered[turn] = value;
  sim::Yield(sim::Stop::kShuffle);
  return sim::lanes[lane ^ apart].offered[turn];
}
