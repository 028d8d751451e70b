#include "worker/trainer/device/cuda.h"

#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <ifaddrs.h>
#include <netdb.h>

#include <array>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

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
                          .has_bf16 = properties->major >= 8};
  if (limit_bytes > 0 && limit_bytes < device.memory_bytes) {
    c10::cuda::CUDACachingAllocator::setMemoryFraction(
        static_cast<double>(limit_bytes) / static_cast<double>(device.memory_bytes), index);
  }
  // Sums in 16 bits would overflow where the CPU's, and the tensor cores' own, do not.
  at::globalContext().setAllowFP16ReductionCuBLAS(false);
  at::globalContext().setAllowBF16ReductionCuBLAS(false);
  return device;
}

int64_t PeakCudaTensorBytes(c10::DeviceIndex index) {
  // The first entry sums the allocator's pools.
  return c10::cuda::CUDACachingAllocator::getDeviceStats(index).allocated_bytes.front().peak;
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
