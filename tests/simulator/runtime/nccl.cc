// NCCL's collectives, through shared memory. A call returns once every rank has made it, and is a
// fault unless all made the same. As in NCCL, a rank whose peer has died waits for ever.
#include <fcntl.h>
#include <linux/futex.h>
#include <nccl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <climits>
#include <cstring>
#include <format>
#include <fstream>
#include <random>

#include "tests/simulator/runtime/machine.h"
#include "tests/simulator/runtime/memory.h"
#include "tests/simulator/runtime/streams.h"

namespace ballast::simulator {
namespace {

constexpr int kMostRanks = 16;
constexpr size_t kChunkBytes = 1 << 20;
// Typical of what NCCL takes of a card as it starts, and then as each kind of collective connects.
constexpr int64_t kCommunicatorBytes = 300 << 20;
constexpr int64_t kConnectionBytes = 100 << 20;

struct Call {
  enum Kind : uint8_t { kInit, kAllGather, kReduceScatter, kAllReduce, kBroadcast };

  Kind kind;
  size_t count = 0;
  ncclDataType_t type = ncclUint8;
  ncclRedOp_t reduction = ncclSum;
  int root = 0;

  bool operator==(const Call&) const = default;

  std::string name() const {
    constexpr std::array kNames = {"Init", "AllGather", "ReduceScatter", "AllReduce", "Broadcast"};
    return kNames.at(kind);
  }
  std::string Describe() const {
    return std::format("{} (count {}, type {}, reduction {}, root {})", name(), count,
                       static_cast<int>(type), static_cast<int>(reduction), root);
  }
};

struct Shared {
  std::atomic<uint32_t> arrivals;
  std::array<Call, kMostRanks> calls;
  std::array<int, kMostRanks> cards;
  alignas(8) std::array<std::array<char, kChunkBytes>, kMostRanks> chunks;
};

struct BFloat16 {
  uint16_t bits;

  explicit BFloat16(float x)
      : bits(x != x
                 ? 0x7FC0
                 : (std::bit_cast<uint32_t>(x) + 0x7FFF + (std::bit_cast<uint32_t>(x) >> 16 & 1)) >>
                       16) {}
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

// Calls `function` with a value of the type, and one of the type that it is summed in.
template <typename Function>
auto WithType(ncclDataType_t type, const Function& function) {
  if (type == ncclInt8) return function(int8_t{}, int{});
  if (type == ncclUint8) return function(uint8_t{}, int{});
  if (type == ncclInt32) return function(int32_t{}, int32_t{});
  if (type == ncclInt64) return function(int64_t{}, int64_t{});
  if (type == ncclFloat16) return function(_Float16{}, float{});
  if (type == ncclBfloat16) return function(BFloat16(0), float{});
  if (type == ncclFloat32) return function(float{}, float{});
  if (type == ncclFloat64) return function(double{}, double{});
  Fault("NCCL's type " + std::to_string(type) + " is not simulated");
}

template <typename T>
T Reduced(ncclRedOp_t reduction, T a, T b) {
  if (reduction == ncclSum || reduction == ncclAvg) return a + b;
  if (reduction == ncclProd) return a * b;
  return reduction == ncclMax ? std::max(a, b) : std::min(a, b);
}

// As NCCL does when it is asked to debug.
void LogCall(const Call& call) {
  const char* pattern = std::getenv("NCCL_DEBUG_FILE");
  if (pattern == nullptr) return;
  std::string path = pattern;
  if (const size_t at = path.find("%p"); at != std::string::npos) {
    path.replace(at, 2, std::to_string(getpid()));
  }
  std::ofstream(path, std::ios::app) << call.name() << ": opCount 0 count " << call.count << '\n';
}

std::string last_error;

ncclResult_t Fail(ncclResult_t result, const std::string& message) {
  last_error = message;
  return result;
}

ncclResult_t TakeMemory(int device, int64_t bytes) {
  if (Reserve(device, bytes)) return ncclSuccess;
  // NCCL's own words, which do not say "out of memory".
  return Fail(ncclUnhandledCudaError, std::format("Failed to CUDA calloc {} bytes", bytes));
}

}  // namespace
}  // namespace ballast::simulator

namespace sim = ballast::simulator;

struct ncclComm {
  sim::Shared* shared;
  int rank;
  int ranks;
  int device;
  uint32_t barriers = 0;
  int64_t taken_bytes = sim::kCommunicatorBytes;
  std::array<bool, 5> connected = {};

  void Barrier() {
    const uint32_t all = ++barriers * ranks;
    if (++shared->arrivals == all) syscall(SYS_futex, &shared->arrivals, FUTEX_WAKE, INT_MAX);
    for (uint32_t seen = shared->arrivals; seen < all; seen = shared->arrivals) {
      syscall(SYS_futex, &shared->arrivals, FUTEX_WAIT, seen, nullptr);
    }
  }

  void Enter(const sim::Call& call) {
    shared->calls.at(rank) = call;
    Barrier();
    for (int other = 0; other < ranks; ++other) {
      if (shared->calls[other] == call) continue;
      sim::Fault(std::format("rank {} entered {}, but rank {} entered {}", rank, call.Describe(),
                             other, shared->calls[other].Describe()));
    }
    Barrier();
  }

  // Each rank shows `bytes` at `mine` to all, a chunk at a time, and `take` gets each chunk's
  // range.
  template <typename Take>
  void Show(const char* mine, size_t bytes, const Take& take) {
    for (size_t done = 0; done < bytes; done += sim::kChunkBytes) {
      const size_t size = std::min(sim::kChunkBytes, bytes - done);
      if (mine != nullptr) std::memcpy(shared->chunks[rank].data(), mine + done, size);
      Barrier();
      take(done, size);
      Barrier();
    }
  }

  // In the order of the ranks, rounding after each as a ring does. `out` may be null.
  void Reduce(const sim::Call& call, const char* mine, size_t bytes, char* out) {
    Show(mine, bytes, [&](size_t done, size_t size) {
      if (out == nullptr) return;
      sim::WithType(call.type, [&]<typename T, typename Wide>(T, Wide) {
        T* sums = reinterpret_cast<T*>(out + done);
        std::memcpy(sums, shared->chunks[0].data(), size);
        for (int other = 1; other < ranks; ++other) {
          const T* terms = reinterpret_cast<const T*>(shared->chunks[other].data());
          const Wide divisor = call.reduction == ncclAvg && other + 1 == ranks ? ranks : 1;
          for (size_t i = 0; i < size / sizeof(T); ++i) {
            sums[i] = static_cast<T>(sim::Reduced(call.reduction, static_cast<Wide>(sums[i]),
                                                  static_cast<Wide>(terms[i])) /
                                     divisor);
          }
        }
      });
    });
  }

  void Move(const sim::Call& call, const char* in, char* out, size_t bytes) {
    if (call.kind == sim::Call::kAllReduce) return Reduce(call, in, bytes, out);
    if (call.kind == sim::Call::kReduceScatter) {
      for (int owner = 0; owner < ranks; ++owner) {
        Reduce(call, in + (owner * bytes), bytes, owner == rank ? out : nullptr);
      }
      return;
    }
    Show(in, bytes, [&](size_t done, size_t size) {
      if (call.kind == sim::Call::kBroadcast) {
        std::memcpy(out + done, shared->chunks.at(call.root).data(), size);
        return;
      }
      for (int other = 0; other < ranks; ++other) {
        std::memcpy(out + (other * bytes) + done, shared->chunks[other].data(), size);
      }
    });
  }

  ncclResult_t Run(const sim::Call& call, const void* sent, void* received, cudaStream_t stream) {
    if (call.reduction > ncclAvg) sim::Fault("NCCL's custom reductions are not simulated");
    if (ranks > 1 && !connected.at(call.kind)) {
      if (const ncclResult_t error = sim::TakeMemory(device, sim::kConnectionBytes)) return error;
      connected[call.kind] = true;
      taken_bytes += sim::kConnectionBytes;
    }
    const size_t bytes =
        call.count * sim::WithType(call.type, [](auto x, auto) { return sizeof x; });
    const bool sends = call.kind != sim::Call::kBroadcast || call.root == rank;
    const auto* in = sends ? static_cast<const char*>(sent) : nullptr;
    auto* out = static_cast<char*>(received);
    const size_t in_bytes = call.kind == sim::Call::kReduceScatter ? ranks * bytes : bytes;
    const size_t out_bytes = call.kind == sim::Call::kAllGather ? ranks * bytes : bytes;
    const bool in_place =
        in + (in_bytes > bytes ? rank * bytes : 0) == out + (out_bytes > bytes ? rank * bytes : 0);
    if (sends && !in_place && in < out + out_bytes && out < in + in_bytes) {
      sim::Fault("the buffers of " + call.Describe() + " overlap, but it is not in place");
    }
    sim::LogCall(call);
    Enter(call);
    // NCCL launches nothing for a lone rank's call in place.
    if (ranks == 1 && in_place) return ncclSuccess;
    std::vector<sim::Use> uses = {{in, sends ? in_bytes : 0, false}, {out, out_bytes, true}};
    if (in_place && call.kind == sim::Call::kAllGather) {
      // A rank's own part keeps its bytes, so others may read it meanwhile.
      uses[1].bytes = rank * bytes;
      uses.push_back({in + bytes, out_bytes - ((rank + 1) * bytes), true});
    }
    sim::Enqueue(stream, call.name(), uses, {.bytes = static_cast<double>(in_bytes + out_bytes)});
    if (!sim::TheMachine().dry || bytes <= sim::kMostDryBytes) Move(call, in, out, bytes);
    return ncclSuccess;
  }
};

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  std::format("/simulated-nccl-{}-{}", getpid(), std::random_device()())
      .copy(id->internal, sizeof id->internal - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* made, int ranks, ncclUniqueId id, int rank) {
  const int device = sim::CurrentDevice();
  if (const ncclResult_t error = sim::TakeMemory(device, sim::kCommunicatorBytes)) return error;
  const int fd = shm_open(id.internal, O_RDWR | O_CREAT, 0600);
  if (fd < 0 || ftruncate(fd, sizeof(sim::Shared)) != 0) {
    return sim::Fail(ncclSystemError, std::strerror(errno));
  }
  auto* shared = static_cast<sim::Shared*>(
      mmap(nullptr, sizeof(sim::Shared), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
  close(fd);
  const int card = shared->cards.at(rank) = sim::TheMachine().visible[device];
  *made = new ncclComm{.shared = shared, .rank = rank, .ranks = ranks, .device = device};
  (*made)->Enter({.kind = sim::Call::kInit, .count = static_cast<size_t>(ranks)});
  shm_unlink(id.internal);
  if (std::count(shared->cards.begin(), shared->cards.begin() + ranks, card) == 1)
    return ncclSuccess;
  return sim::Fail(ncclInvalidUsage, "Duplicate GPU detected");
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* /*config*/) {
  return ncclCommInitRank(made, ranks, id, rank);
}

// Another thread may still be in one of its calls, so the object stays.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  sim::Reserve(comm->device, -std::exchange(comm->taken_bytes, 0));
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommAbort(comm); }
ncclResult_t ncclCommFinalize(ncclComm_t /*comm*/) { return ncclSuccess; }
ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return ncclSuccess; }
const char* ncclGetLastError(ncclComm_t /*comm*/) { return sim::last_error.c_str(); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*comm*/, ncclResult_t* error) {
  return *error = ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* ranks) {
  *ranks = comm->ranks;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return comm->Run({sim::Call::kAllGather, count, type}, in, out, stream);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return comm->Run({sim::Call::kReduceScatter, count, type, reduction}, in, out, stream);
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return comm->Run({sim::Call::kAllReduce, count, type, reduction}, in, out, stream);
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return comm->Run({sim::Call::kBroadcast, count, type, ncclSum, root}, in, out, stream);
}

ncclResult_t ncclBcast(void* values, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(values, values, count, type, root, comm, stream);
}

// NCCL's own would crash on these communicators.
#define BALLAST_NOT_SIMULATED(name)  \
  void Simulated##name() asm(#name); \
  void Simulated##name() { sim::Fault(#name " is not simulated"); }

BALLAST_NOT_SIMULATED(ncclSend)
BALLAST_NOT_SIMULATED(ncclRecv)
BALLAST_NOT_SIMULATED(ncclReduce)
BALLAST_NOT_SIMULATED(ncclCommSplit)
BALLAST_NOT_SIMULATED(ncclRedOpCreatePreMulSum)

}  // extern "C"
