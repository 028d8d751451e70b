#include "worker/trainer/device/cpu_allocator.h"

#include <atomic>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "common/units.h"
#include "worker/trainer/torch.h"

namespace ballast {
namespace {

// What vector code expects. Each allocation's size is kept in as many bytes before it.
constexpr int64_t kAlignment = 64;

std::atomic<int64_t> limit = 0;
std::atomic<int64_t> in_use = 0;
std::atomic<int64_t> peak = 0;
std::atomic<int64_t> refused = 0;
std::atomic<int64_t> in_use_when_refused = 0;

void Free(void* data) {
  if (data == nullptr) return;
  void* block = static_cast<char*>(data) - kAlignment;
  in_use -= *static_cast<int64_t*>(block);
  std::free(block);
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
    void* block = std::aligned_alloc(kAlignment, (CeilDiv(bytes, kAlignment) + 1) * kAlignment);
    if (block == nullptr) Refuse(bytes, "and the system has no more to give");
    *static_cast<int64_t*>(block) = bytes;
    const int64_t total = in_use += bytes;
    for (int64_t seen = peak; seen < total && !peak.compare_exchange_weak(seen, total);) {
    }
    void* data = static_cast<char*>(block) + kAlignment;
    return {data, data, &Free, cpu};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &Free; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

void CountCpuTensors(int64_t limit_bytes) {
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
