#include "worker/trainer/device/cuda.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>
#include <ifaddrs.h>
#include <netdb.h>

#include <array>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "common/log.h"
#include "common/status.h"

namespace ballast {
namespace {

// NCCL chooses by interface, not by address. Empty if none has this address.
std::string InterfaceOf(const std::string& address) {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return "";
  std::string name;
  for (const ifaddrs* each = list; each != nullptr; each = each->ifa_next) {
    std::array<char, NI_MAXHOST> host{};
    if (each->ifa_addr != nullptr &&
        getnameinfo(each->ifa_addr, sizeof(sockaddr_storage), host.data(), host.size(), nullptr, 0,
                    NI_NUMERICHOST) == 0 &&
        address == host.data()) {
      name = each->ifa_name;
    }
  }
  freeifaddrs(list);
  return name;
}

std::mutex refusal_mutex;
v1::RankFailure::Memory refusal;

// Fragments are of no use to the allocation, so all that is reserved counts as in use.
void NoteRefusal(int64_t index, size_t asked, size_t allowed, size_t free) {
  const int64_t reserved =
      c10::cuda::CUDACachingAllocator::getDeviceStats(static_cast<c10::DeviceIndex>(index))
          .reserved_bytes.front()
          .current;
  const std::scoped_lock lock(refusal_mutex);
  refusal.set_asked_bytes(static_cast<int64_t>(asked));
  refusal.set_in_use_bytes(reserved);
  refusal.set_limit_bytes(static_cast<int64_t>(std::min(allowed, reserved + free)));
}

}  // namespace

std::vector<v1::Gpu> ListGpus() {
  std::vector<v1::Gpu> gpus;
  for (c10::DeviceIndex index = 0; index < c10::cuda::device_count(); ++index) {
    const cudaDeviceProp* properties = at::cuda::getDeviceProperties(index);
    v1::Gpu& gpu = gpus.emplace_back();
    gpu.set_index(index);
    gpu.set_name(properties->name);
    gpu.set_memory_bytes(static_cast<int64_t>(properties->totalGlobalMem));
  }
  return gpus;
}

absl::StatusOr<CudaDevice> OpenCuda(c10::DeviceIndex index, int64_t limit_bytes) {
  if (index >= c10::cuda::device_count()) {
    return Invalid("CUDA has no device ", static_cast<int>(index), " here; it sees ",
                   static_cast<int>(c10::cuda::device_count()),
                   ". Check the driver and the agent's --gpus.");
  }
  at::globalContext().lazyInitDevice(at::kCUDA);
  c10::cuda::set_device(index);
  const cudaDeviceProp* properties = at::cuda::getDeviceProperties(index);
  const CudaDevice device{.memory_bytes = static_cast<int64_t>(properties->totalGlobalMem),
                          .is_ampere_or_later = properties->major >= 8};
  if (limit_bytes > 0 && limit_bytes < device.memory_bytes) {
    c10::cuda::CUDACachingAllocator::setMemoryFraction(
        static_cast<double>(limit_bytes) / static_cast<double>(device.memory_bytes), index);
  }
  c10::cuda::CUDACachingAllocator::attachOutOfMemoryObserver(NoteRefusal);
  // Sums in 16 bits would overflow where the CPU's, and the tensor cores' own, do not.
  at::globalContext().setAllowFP16ReductionCuBLAS(false);
  at::globalContext().setAllowBF16ReductionCuBLAS(false);
  return device;
}

int64_t PeakCudaTensorBytes(c10::DeviceIndex index) {
  // The first entry sums the allocator's pools.
  return c10::cuda::CUDACachingAllocator::getDeviceStats(index).allocated_bytes.front().peak;
}

v1::RankFailure::Memory RefusedCudaAllocation() {
  const std::scoped_lock lock(refusal_mutex);
  return refusal;
}

void PinForCuda(std::span<char> memory) {
  if (cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterPortable) != cudaSuccess) {
    // Reading the error also clears it.
    Log("Snapshots go to unpinned memory: ", cudaGetErrorString(cudaGetLastError()));
  }
}

std::function<void()> PlanCudaCopy(const std::vector<at::Tensor>& tensors, char* out) {
  static const c10::cuda::CUDAStream kCopies = c10::cuda::getStreamFromPool();
  c10::Event written(c10::kCUDA);
  written.record(c10::cuda::getCurrentCUDAStream());
  written.block(kCopies);
  return [tensors, out] {
    const c10::cuda::CUDAGuard device(kCopies.device_index());
    char* next = out;
    for (const at::Tensor& tensor : tensors) {
      C10_CUDA_CHECK(cudaMemcpyAsync(next, tensor.const_data_ptr(), tensor.nbytes(),
                                     cudaMemcpyDeviceToHost, kCopies));
      next += tensor.nbytes();
    }
    kCopies.synchronize();
  };
}

void RunOnCuda(const fused::Work& work, int64_t rows) {
  C10_CUDA_CHECK(static_cast<cudaError_t>(
      fused::LaunchRows(work, rows, c10::cuda::getCurrentCUDAStream().stream())));
}

c10::intrusive_ptr<c10d::Backend> MakeNcclBackend(const c10::intrusive_ptr<c10d::Store>& store,
                                                  int rank, int ranks, const std::string& address,
                                                  std::chrono::milliseconds timeout) {
  if (const std::string name = InterfaceOf(address); !name.empty()) {
    setenv("NCCL_SOCKET_IFNAME", ("=" + name).c_str(), /*replace=*/0);
  }
  const auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = timeout;
  options->group_name = "ballast";
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(store, rank, ranks, options);
}

}  // namespace ballast
