#include "worker/trainer/device/device.h"

#include <c10/core/DeviceGuard.h>

#include <cstdlib>
#include <cstring>

#include "absl/strings/match.h"
#include "common/spec.h"
#include "common/status.h"
#include "worker/trainer/device/cpu_allocator.h"
#include "worker/trainer/device/cuda.h"

namespace ballast {

absl::StatusOr<Device> Device::Open(const v1::RankCommand::Start& start) {
  const v1::JobSpec& spec = start.assignment().spec();
  at::set_num_threads(spec.resources().threads_per_rank());
  Device device{at::Device(start.device())};
  if (device.device_.is_cpu()) {
    CountCpuTensors(MemoryLimitBytes(spec));
    device.memory_bytes_ = start.slot_memory_bytes();
    return device;
  }

  if (spec.training().deterministic()) {
    // cuBLAS reads this when it starts, and is repeatable only with a fixed workspace.
    setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*replace=*/0);
    at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
    at::globalContext().setDeterministicFillUninitializedMemory(false);
  }
  ASSIGN_OR_RETURN(const CudaDevice cuda, OpenCuda(device.device_.index(), MemoryLimitBytes(spec)));
  if (spec.training().precision() == "bf16" && !cuda.is_ampere_or_later) {
    return Invalid("training.precision is bf16, which this GPU lacks. Use fp16.");
  }
  device.memory_bytes_ = cuda.memory_bytes;
  device.is_ampere_or_later_ = cuda.is_ampere_or_later;
  return device;
}

int64_t Device::PeakTensorBytes() const {
  return device_.is_cpu() ? PeakCpuTensorBytes() : PeakCudaTensorBytes(device_.index());
}

std::optional<v1::RankFailure::Memory> Device::RefusedAllocation() const {
  const v1::RankFailure::Memory memory =
      device_.is_cpu() ? RefusedCpuAllocation() : RefusedCudaAllocation();
  return memory.asked_bytes() > 0 ? std::optional(memory) : std::nullopt;
}

void Device::ReadyHostMemory(std::span<char> memory) const {
  // Reading maps many pages at each fault, where the copy's writes would map one.
  constexpr size_t kPageBytes = 4096;
  for (size_t at = 0; at < memory.size(); at += kPageBytes) {
    [[maybe_unused]] const char touched = *static_cast<volatile char*>(&memory[at]);
  }
  const c10::DeviceGuard on_ours(device_);
  if (!device_.is_cpu()) PinForCuda(memory);
}

std::function<void()> Device::PlanCopyToHost(const std::vector<at::Tensor>& tensors,
                                             char* out) const {
  if (!device_.is_cpu()) return PlanCudaCopy(tensors, out);
  return [tensors, out] {
    char* next = out;
    for (const at::Tensor& tensor : tensors) {
      std::memcpy(next, tensor.const_data_ptr(), tensor.nbytes());
      next += tensor.nbytes();
    }
  };
}

bool SaysOutOfMemory(std::string_view error) {
  return absl::StrContains(error, "out of memory") || absl::StrContains(error, "_ALLOC_FAILED") ||
         absl::StrContains(error, "_ALLOCATION_FAILED");
}

void Device::Seed(uint64_t seed) const {
  at::Generator generator = at::globalContext().defaultGenerator(device_);
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(seed);
}

}  // namespace ballast
