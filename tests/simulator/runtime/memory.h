// The cards' memory, and the host memory that they may reach. All of it is the host's own, at the
// addresses that CUDA hands out. Any thread may call these.
#pragma once

#include <cstdint>
#include <optional>

namespace ballast::simulator {

inline constexpr int kPinned = -1;

struct Allocation {
  char* begin;
  size_t bytes;
  // Or kPinned.
  int device;
};

// What it lies in; nothing for pageable memory.
std::optional<Allocation> AllocationAt(const void* address);

// Takes `bytes` of the card from all processes, or gives them back if negative. The first call also
// makes this process's context, which has a size of its own. False if there is no room.
bool Reserve(int device, int64_t bytes);
bool HasContext(int device);
int64_t FreeBytes(int device);

// Null if there is no room.
void* Allocate(int device, size_t bytes);
bool Free(void* begin);

// For memory that the caller has mapped. False if any of it is pinned already.
bool Pin(void* begin, size_t bytes);
bool Unpin(void* begin);

}  // namespace ballast::simulator
