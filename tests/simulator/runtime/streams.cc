#include "tests/simulator/runtime/streams.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <format>
#include <list>
#include <map>
#include <memory_resource>
#include <mutex>
#include <optional>
#include <set>

#include "tests/simulator/runtime/machine.h"
#include "tests/simulator/runtime/memory.h"

namespace ballast::simulator {
namespace {

struct Access {
  int stream;
  uint64_t tick;
  const std::string* name;

  bool Precedes(const Clock& clock) const {
    return stream < std::ssize(clock) && tick <= clock[stream];
  }
};

// A run of bytes that have all been used alike.
struct History {
  const char* end;
  std::optional<Access> write;
  // At most one for each stream.
  std::vector<Access> reads;
};

struct LateCopy {
  Access access;
  char* to;
  std::string bytes;
};

// Whether `clock` has learned anything.
bool Join(Clock& clock, const Clock& other) {
  clock.resize(std::max(clock.size(), other.size()));
  bool learned = false;
  for (size_t i = 0; i < other.size(); ++i) {
    learned |= other[i] > clock[i];
    clock[i] = std::max(clock[i], other[i]);
  }
  return learned;
}

thread_local Clock polled;

struct Order {
  std::recursive_mutex mutex;
  std::map<int, CUstream_st> defaults;
  std::vector<CUstream_st*> used;
  Clock awaited;
  // From a pool: small blocks between a program's large ones would keep malloc from reusing those.
  std::pmr::unsynchronized_pool_resource pool;
  std::pmr::map<const char*, History> histories{&pool};
  std::list<LateCopy> late;
  std::set<std::string> names;

  Clock HostClock() const {
    Clock clock = awaited;
    Join(clock, polled);
    return clock;
  }

  // Gives the stream all that its next piece of work comes after.
  CUstream_st& CatchUp(cudaStream_t handle) {
    CUstream_st& stream = StreamOf(handle);
    if (stream.index < 0) {
      stream.index = static_cast<int>(used.size());
      used.push_back(&stream);
      stream.clock.resize(std::max(stream.clock.size(), used.size()));
    }
    Join(stream.clock, HostClock());
    for (const CUstream_st* other : used) {
      if (other->device == stream.device && stream.blocking && other->blocking &&
          (IsDefault(stream) || IsDefault(*other))) {
        Join(stream.clock, other->clock);
      }
    }
    return stream;
  }

  bool IsDefault(const CUstream_st& stream) const {
    const auto found = defaults.find(stream.device);
    return found != defaults.end() && &found->second == &stream;
  }

  std::string NameOf(int index) const {
    return IsDefault(*used[index]) ? "the default stream" : std::format("stream {}", index);
  }

  // Returns the history that begins at `at`, or else the next.
  auto SplitAt(const char* at) {
    const auto next = histories.lower_bound(at);
    if (next == histories.begin() || std::prev(next)->second.end <= at) return next;
    History& cut = std::prev(next)->second;
    const auto rest = histories.emplace_hint(next, at, cut);
    cut.end = at;
    return rest;
  }

  template <typename Describe>
  void Check(const Use& use, const Clock& clock, const Describe& describe_user) {
    const char* begin = static_cast<const char*>(use.begin);
    const auto check = [&](const Access& earlier, std::string_view verb) {
      if (earlier.Precedes(clock)) return;
      Fault(std::format("{} {} memory that {} on {} {}, and no wait orders the two",
                        describe_user(), use.writes ? "writes" : "reads", *earlier.name,
                        NameOf(earlier.stream), verb));
    };
    for (auto each = SplitAt(begin); each != histories.end() && each->first < begin + use.bytes;
         ++each) {
      if (each->second.write) check(*each->second.write, "writes");
      if (!use.writes) continue;
      for (const Access& read : each->second.reads) check(read, "reads");
    }
  }

  void Note(const Use& use, const Access& access) {
    const char* at = static_cast<const char*>(use.begin);
    const char* end = at + use.bytes;
    const auto last = SplitAt(end);
    auto each = SplitAt(at);
    if (use.writes) {
      histories.emplace_hint(histories.erase(each, last), at, History{end, access, {}});
      return;
    }
    for (; at < end; at = (each++)->second.end) {
      if (each == last || each->first > at) {
        each = histories.emplace_hint(each, at, History{each == last ? end : each->first, {}, {}});
      }
      std::erase_if(each->second.reads, [&](const Access& a) { return a.stream == access.stream; });
      each->second.reads.push_back(access);
    }
  }

  template <typename Condition>
  void Deliver(const Condition& is_due) {
    late.remove_if([&](const LateCopy& copy) {
      if (!is_due(copy)) return false;
      std::ranges::copy(copy.bytes, copy.to);
      return true;
    });
  }

  void Learn(const Clock& clock, bool by_waiting) {
    Clock known = HostClock();
    if (Join(known, clock) && by_waiting) CountWait();
    Join(by_waiting ? awaited : polled, clock);
    Deliver([&](const LateCopy& copy) { return copy.access.Precedes(known); });
  }
};

// Holds the lock until the end of its scope, or of the expression that it is part of.
class Locked {
 public:
  Order* operator->() const { return &order_; }

 private:
  static Order& TheOrder() {
    static Order& order = *new Order;
    return order;
  }

  Order& order_ = TheOrder();
  std::scoped_lock<std::recursive_mutex> lock_{order_.mutex};
};

void CheckReach(const std::string& name, const Use& use, int device) {
  const std::optional<Allocation> within = AllocationAt(use.begin);
  if (!within) Fault(name + " is given memory that is neither a card's nor pinned");
  if (static_cast<const char*>(use.begin) + use.bytes > within->begin + within->bytes) {
    Fault(name + " goes past the end of an allocation");
  }
  if (within->device != kPinned && within->device != device && !name.starts_with("copy")) {
    Fault(
        std::format("{} on device {} is given memory of device {}", name, device, within->device));
  }
}

}  // namespace

CUstream_st& StreamOf(cudaStream_t stream) {
  if (stream != nullptr && stream != cudaStreamLegacy) return *stream;
  const int device = CurrentDevice();
  return Locked()->defaults.try_emplace(device, device, true).first->second;
}

void Enqueue(cudaStream_t stream, const std::string& name, const std::vector<Use>& uses,
             const Cost& cost) {
  const Locked order;
  CUstream_st& on = order->CatchUp(stream);
  const Access access{on.index, ++on.clock[on.index], &*order->names.insert(name).first};
  for (const Use& use : uses) {
    if (use.bytes == 0) continue;
    CheckReach(name, use, on.device);
    order->Check(use, on.clock, [&] { return name + " on " + order->NameOf(on.index); });
    order->Note(use, access);
    const char* begin = static_cast<const char*>(use.begin);
    order->Deliver([&](const LateCopy& copy) {
      return copy.to < begin + use.bytes && begin < copy.to + copy.bytes.size();
    });
  }
  const bool aside = cost.kind == Cost::Kind::kTransfer && !order->IsDefault(on);
  Count(aside ? name + ", aside" : name, cost, TheMachine().card(on.device));
}

void CopyWhenAwaited(cudaStream_t stream, void* to, const void* from, size_t bytes) {
  const Locked order;
  const CUstream_st& on = StreamOf(stream);
  order->late.push_back({.access = {on.index, on.clock[on.index], nullptr},
                         .to = static_cast<char*>(to),
                         .bytes = std::string(static_cast<const char*>(from), bytes)});
}

void UseOnHost(const std::string& name, const Use& use) {
  const Locked order;
  order->Check(use, order->HostClock(), [&] { return name + " on the host"; });
}

void Record(cudaEvent_t event, cudaStream_t stream) {
  const Locked order;
  event->clock = order->CatchUp(stream).clock;
  event->recorded_seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void MakeWait(cudaStream_t stream, cudaEvent_t event) {
  const Locked order;
  Join(order->CatchUp(stream).clock, event->clock);
}

void Await(cudaStream_t stream) {
  const Locked order;
  order->Learn(order->CatchUp(stream).clock, /*by_waiting=*/true);
}

void Await(cudaEvent_t event) { Locked()->Learn(event->clock, /*by_waiting=*/true); }

void AwaitDevice() {
  const Locked order;
  Clock all;
  for (const CUstream_st* stream : order->used) {
    if (stream->device == CurrentDevice()) Join(all, stream->clock);
  }
  order->Learn(all, /*by_waiting=*/true);
}

void Poll(cudaStream_t stream) { Locked()->Learn(StreamOf(stream).clock, /*by_waiting=*/false); }

void Poll(cudaEvent_t event) { Locked()->Learn(event->clock, /*by_waiting=*/false); }

}  // namespace ballast::simulator
