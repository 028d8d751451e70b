#include "worker/trainer/device/cuda.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "common/base/status.h"

namespace ballast {
namespace {

// For what CUDA loads at a kernel's first launch, and what NCCL connects at an algorithm's first
// use. Neither can make LibTorch's allocator give up its cache.
constexpr int64_t kReserveBytes = 768 << 20;

int64_t ReservedBytes(c10::DeviceIndex index) {
  // The first entry sums the allocator's pools.
  return c10::cuda::CUDACachingAllocator::getDeviceStats(index).reserved_bytes.front().current;
}

std::pair<int64_t, int64_t> FreeAndTotalBytes() {
  size_t free = 0;
  size_t total = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
  return {free, total};
}

std::mutex refusal_mutex;
v1::RankFailure::Memory refusal;

// Fragments are of no use to the allocation, so all that is reserved counts as in use.
void NoteRefusal(int64_t index, size_t asked, size_t allowed, size_t free) {
  const int64_t reserved = ReservedBytes(static_cast<c10::DeviceIndex>(index));
  const std::scoped_lock lock(refusal_mutex);
  refusal.set_asked_bytes(static_cast<int64_t>(asked));
  refusal.set_in_use_bytes(reserved);
  refusal.set_limit_bytes(static_cast<int64_t>(std::min(allowed, reserved + free)));
}

}  // namespace

absl::StatusOr<v1::Gpu> OpenCuda(c10::DeviceIndex index) {
  ASSIGN_OR_RETURN(v1::Gpu gpu, DescribeGpu(index));
  at::globalContext().lazyInitDevice(at::kCUDA);
  c10::cuda::set_device(index);
  c10::cuda::CUDACachingAllocator::attachOutOfMemoryObserver(NoteRefusal);
  // Sums in 16 bits would overflow where the CPU's, and the tensor cores' own, do not.
  at::globalContext().setAllowFP16ReductionCuBLAS(false);
  at::globalContext().setAllowBF16ReductionCuBLAS(false);
  return gpu;
}

int64_t CudaRoomBytes(c10::DeviceIndex index) {
  return std::max<int64_t>(0, FreeAndTotalBytes().first - kReserveBytes) + ReservedBytes(index);
}

void LimitCudaTensors(c10::DeviceIndex index, int64_t limit_bytes) {
  c10::cuda::CUDACachingAllocator::setMemoryFraction(
      static_cast<double>(limit_bytes) / static_cast<double>(FreeAndTotalBytes().second), index);
}

at::Tensor MakePinned(int64_t elements, at::ScalarType type) {
  void* memory = nullptr;
  const cudaError_t result =
      cudaHostAlloc(&memory, elements * c10::elementSize(type), cudaHostAllocDefault);
  if (result == cudaErrorMemoryAllocation) throw std::bad_alloc();
  C10_CUDA_CHECK(result);
  return at::from_blob(memory, {elements}, type);
}

int64_t PeakCudaTensorBytes(c10::DeviceIndex index) {
  return c10::cuda::CUDACachingAllocator::getDeviceStats(index).allocated_bytes.front().peak;
}

v1::RankFailure::Memory RefusedCudaAllocation() {
  const std::scoped_lock lock(refusal_mutex);
  return refusal;
}

void RunOnCuda(const fused::Work& work, int64_t rows) {
  C10_CUDA_CHECK(static_cast<cudaError_t>(
      fused::LaunchRows(work, rows, c10::cuda::getCurrentCUDAStream().stream())));
}

c10::intrusive_ptr<c10d::Backend> MakeNcclBackend(const c10::intrusive_ptr<c10d::Store>& store,
                                                  int rank, int ranks,
                                                  std::chrono::milliseconds timeout) {
  const auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = timeout;
  options->group_name = "ballast";
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(store, rank, ranks, options);
}

}  // namespace ballast
