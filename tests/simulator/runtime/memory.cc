#include "tests/simulator/runtime/memory.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <map>
#include <mutex>

#include "tests/simulator/runtime/machine.h"

namespace ballast::simulator {
namespace {

// Typical of a process that has loaded LibTorch's kernels; no card publishes it.
constexpr int64_t kContextBytes = 520 << 20;
constexpr uintptr_t kAlignment = 2 << 20;

// A process's use of a card is the length of a lock in the card's file, so it ends with the process
// however that dies. Each has a slot of its own there; slot 0 makes them take turns.
class Share {
 public:
  explicit Share(int device) : capacity_(TheMachine().card(device).memory_bytes) {
    const auto path =
        TheMachine().folder / ("card-" + std::to_string(TheMachine().visible[device]));
    fd_ = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd_ < 0) Fault("cannot open " + path.string());
  }

  bool has_context() const { return bytes_ > 0; }

  int64_t Free() const {
    int64_t free = capacity_ - bytes_;
    for (int slot = 1; slot < kSlots; ++slot) free -= HeldByAnother(slot);
    return free;
  }

  bool Add(int64_t bytes) {
    if (!has_context()) bytes += kContextBytes;
    if (bytes == 0) return true;
    Lock(F_WRLCK, 0, 1);
    while (!has_context() && HeldByAnother(slot_) > 0) ++slot_;
    const bool fits = bytes <= Free() && slot_ < kSlots;
    if (fits) {
      bytes_ += bytes;
      Lock(F_UNLCK, slot_, kSlotBytes);
      Lock(F_WRLCK, slot_, bytes_);
    }
    Lock(F_UNLCK, 0, 1);
    return fits;
  }

 private:
  static constexpr int kSlots = 32;
  static constexpr int64_t kSlotBytes = int64_t{1} << 40;

  static flock Range(short type, int slot, int64_t bytes) {
    return {.l_type = type,
            .l_whence = SEEK_SET,
            .l_start = slot * kSlotBytes,
            .l_len = bytes,
            .l_pid = 0};
  }

  void Lock(short type, int slot, int64_t bytes) const {
    flock range = Range(type, slot, bytes);
    while (fcntl(fd_, F_SETLKW, &range) != 0 && errno == EINTR) continue;
  }

  int64_t HeldByAnother(int slot) const {
    flock range = Range(F_WRLCK, slot, 1);
    fcntl(fd_, F_GETLK, &range);
    return range.l_type == F_UNLCK ? 0 : range.l_len;
  }

  int64_t capacity_;
  int fd_;
  int slot_ = 1;
  int64_t bytes_ = 0;
};

struct Memory {
  std::recursive_mutex mutex;
  std::map<int, Share> shares;
  std::map<const char*, Allocation> allocations;

  Share& share(int device) { return shares.try_emplace(device, device).first->second; }
};

// Never destroyed: LibTorch frees memory after main has returned.
Memory& TheMemory() {
  static Memory& memory = *new Memory;
  return memory;
}

std::optional<Allocation> Remove(void* begin) {
  const std::scoped_lock lock(TheMemory().mutex);
  const auto node = TheMemory().allocations.extract(static_cast<char*>(begin));
  return node ? std::optional(node.mapped()) : std::nullopt;
}

}  // namespace

std::optional<Allocation> AllocationAt(const void* address) {
  const std::scoped_lock lock(TheMemory().mutex);
  auto found = TheMemory().allocations.upper_bound(static_cast<const char*>(address));
  if (found == TheMemory().allocations.begin()) return std::nullopt;
  const Allocation& before = (--found)->second;
  return address < before.begin + before.bytes ? std::optional(before) : std::nullopt;
}

bool Reserve(int device, int64_t bytes) {
  const std::scoped_lock lock(TheMemory().mutex);
  return TheMemory().share(device).Add(bytes);
}

bool HasContext(int device) {
  const std::scoped_lock lock(TheMemory().mutex);
  return TheMemory().share(device).has_context();
}

int64_t FreeBytes(int device) {
  const std::scoped_lock lock(TheMemory().mutex);
  return TheMemory().share(device).Free();
}

void* Allocate(int device, size_t bytes) {
  if (device != kPinned && !Reserve(device, static_cast<int64_t>(bytes))) return nullptr;
  // From there, dry_host.cc keeps it from filling the host.
  if (device == kPinned && TheMachine().dry) {
    void* begin = nullptr;
    return posix_memalign(&begin, kAlignment, (bytes + kAlignment - 1) & -kAlignment) == 0 &&
                   Pin(begin, bytes)
               ? begin
               : nullptr;
  }
  // What lies before and after it stays unreadable.
  void* mapped = mmap(nullptr, bytes + (2 * kAlignment), PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  auto* begin =
      reinterpret_cast<char*>((reinterpret_cast<uintptr_t>(mapped) + kAlignment) & -kAlignment);
  if (mapped == MAP_FAILED || mprotect(begin, bytes, PROT_READ | PROT_WRITE) != 0) {
    Fault("the host has no addresses left for " + std::to_string(bytes) + " bytes");
  }
  // One touched byte would cost a huge page.
  if (TheMachine().dry) madvise(begin, bytes, MADV_NOHUGEPAGE);
  const std::scoped_lock lock(TheMemory().mutex);
  TheMemory().allocations[begin] = {.begin = begin, .bytes = bytes, .device = device};
  return begin;
}

bool Free(void* begin) {
  const std::optional<Allocation> gone = Remove(begin);
  if (!gone) return false;
  // The addresses are not used again, so a late use of them crashes.
  madvise(begin, gone->bytes, MADV_DONTNEED);
  mprotect(begin, gone->bytes, PROT_NONE);
  return gone->device == kPinned || Reserve(gone->device, -static_cast<int64_t>(gone->bytes));
}

bool Pin(void* begin, size_t bytes) {
  const std::scoped_lock lock(TheMemory().mutex);
  char* first = static_cast<char*>(begin);
  const auto next = TheMemory().allocations.lower_bound(first);
  if (AllocationAt(first) || (next != TheMemory().allocations.end() && next->first < first + bytes))
    return false;
  TheMemory().allocations[first] = {.begin = first, .bytes = bytes, .device = kPinned};
  return true;
}

bool Unpin(void* begin) { return Remove(begin).has_value(); }

}  // namespace ballast::simulator
