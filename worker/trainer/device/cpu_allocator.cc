#include "worker/trainer/device/cpu_allocator.h"

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "common/base/units.h"
#include "worker/trainer/base/torch.h"

namespace ballast {
namespace {

// What vector code expects.
constexpr int64_t kAlignment = 64;
// The heap grows by as much at a time.
constexpr int kGrowthBytes = 32 << 20;

// It lies just before each tensor's memory.
struct Header {
  void* block;
  int64_t bytes;
};

std::atomic<int64_t> limit = 0;
std::atomic<int64_t> in_use = 0;
std::atomic<int64_t> peak = 0;
std::atomic<int64_t> refused = 0;
std::atomic<int64_t> in_use_when_refused = 0;

void Free(void* data) {
  if (data == nullptr) return;
  const Header& header = static_cast<Header*>(data)[-1];
  in_use -= header.bytes;
  std::free(header.block);
}

// Taking memory and giving it back 4 KiB at a time is most of what a restart costs.
void PreferHugePages(char* begin, const char* end) {
  begin -= reinterpret_cast<uintptr_t>(begin) % getpagesize();
  if (begin < end) madvise(begin, end - begin, MADV_HUGEPAGE);
}

[[noreturn]] void Refuse(int64_t asked, const std::string& because) {
  C10_THROW_ERROR(OutOfMemoryError, absl::StrCat("asked for ", FormatBytes(asked), " with ",
                                                 FormatBytes(in_use), " in use, ", because));
}

class CountingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    const c10::Device cpu(c10::kCPU);
    if (size == 0) return {nullptr, nullptr, &Free, cpu};
    const auto bytes = static_cast<int64_t>(size);
    if (limit > 0 && in_use + bytes > limit) {
      refused = bytes;
      in_use_when_refused = in_use.load();
      Refuse(bytes, absl::StrCat("and resources.memory_per_rank is ", FormatBytes(limit)));
    }
    // Not aligned_alloc, whose offcuts keep a freed block from serving the same size again.
    auto* block = static_cast<char*>(std::malloc(size + kAlignment));
    if (block == nullptr) Refuse(bytes, "and the system has no more to give");
    char* top = static_cast<char*>(sbrk(0));
    if (char* before = heap_top_.exchange(top); before < top) PreferHugePages(before, top);
    static_assert(sizeof(Header) <= alignof(std::max_align_t));
    void* data = block + (kAlignment - (reinterpret_cast<uintptr_t>(block) % kAlignment));
    static_cast<Header*>(data)[-1] = {.block = block, .bytes = bytes};
    const int64_t total = in_use += bytes;
    for (int64_t seen = peak; seen < total && !peak.compare_exchange_weak(seen, total);) {
    }
    return {data, data, &Free, cpu};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &Free; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  std::atomic<char*> heap_top_ = static_cast<char*>(sbrk(0));
};

}  // namespace

void CountCpuTensors(int64_t limit_bytes) {
  // Every step frees and allocates the same sizes; returning them to the kernel costs page faults.
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TOP_PAD, kGrowthBytes);
  mallopt(M_TRIM_THRESHOLD, -1);
  static CountingAllocator allocator;
  limit = limit_bytes;
  c10::SetCPUAllocator(&allocator, /*priority=*/1);
}

int64_t PeakCpuTensorBytes() { return peak; }

v1::RankFailure::Memory RefusedCpuAllocation() {
  v1::RankFailure::Memory memory;
  memory.set_asked_bytes(refused);
  memory.set_in_use_bytes(in_use_when_refused);
  memory.set_limit_bytes(refused > 0 ? limit.load() : 0);
  return memory;
}

}  // namespace ballast
