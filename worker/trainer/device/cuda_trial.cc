// Whether this build can use the machine's driver and cards, and if not, what to do.
#include <cuda_runtime_api.h>
#include <torch/version.h>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/job/out_of_memory.h"
#include "worker/trainer/device/cuda.h"

namespace ballast {
namespace {

std::string VersionText(int cuda) { return absl::StrCat(cuda / 1000, ".", cuda % 1000 / 10); }

std::string WhyNoGpus(cudaError_t error) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (error != cudaErrorInsufficientDriver) {
    return absl::StrCat("CUDA does not start: ", cudaGetErrorString(error),
                        ". Check the driver with nvidia-smi, then restart the agent.");
  }
  constexpr int kMajor = CUDART_VERSION / 1000;
  return absl::StrCat("The NVIDIA driver is for CUDA ", VersionText(driver),
                      ", and this ballast-trainer needs CUDA ", kMajor, ". Install driver ",
                      kMajor == 12 ? 525 : 580, " or later.");
}

}  // namespace

absl::StatusOr<v1::Gpu> DescribeGpu(int index) {
  cudaDeviceProp properties{};
  if (const cudaError_t error = cudaGetDeviceProperties(&properties, index)) {
    return absl::InvalidArgumentError(absl::StrCat("CUDA has no device ", index,
                                                   " here: ", cudaGetErrorString(error),
                                                   ". Check the driver and the agent's --gpus."));
  }
  v1::Gpu gpu;
  gpu.set_index(index);
  gpu.set_name(properties.name);
  gpu.set_memory_bytes(static_cast<int64_t>(properties.totalGlobalMem));
  gpu.set_compute_capability((10 * properties.major) + properties.minor);
  return gpu;
}

v1::DeviceList ListGpus() {
  v1::DeviceList list;
  int count = 0;
  // LibTorch's own count would take an old driver for no GPU.
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error != cudaSuccess && error != cudaErrorNoDevice) list.add_problems(WhyNoGpus(error));
  for (int index = 0; error == cudaSuccess && index < count; ++index) {
    const absl::StatusOr<v1::Gpu> gpu = DescribeGpu(index);
    gpu.ok() ? list.add_gpus()->CopyFrom(*gpu) : list.add_problems(gpu.status().message());
  }
  return list;
}

std::string TryGpu(int index) {
  const absl::StatusOr<v1::Gpu> gpu = DescribeGpu(index);
  if (!gpu.ok()) return absl::StrCat("is gone. ", gpu.status().message());
  std::string error = "it computed a wrong result";
  try {
    // The same sums by cuBLAS and by LibTorch's own kernels. fp16 holds them exactly.
    const at::Tensor ones =
        at::ones({64, 64}, at::device({at::kCUDA, static_cast<int8_t>(index)}).dtype(at::kHalf));
    if (!ones.mm(ones).ne(ones.sum(0)).any().item<bool>()) return "";
  } catch (const c10::Error& thrown) {
    error = thrown.msg().substr(0, thrown.msg().find('\n'));
  }
  // Another process has it for now, which says nothing against the card.
  if (SaysOutOfMemory(error) || absl::StrContains(error, "busy or unavailable")) return "";
  if (absl::StrContains(error, "no kernel image")) {
    return absl::StrCat(
        "has compute capability ", gpu->compute_capability() / 10, ".",
        gpu->compute_capability() % 10, ", for which PyTorch " TORCH_VERSION " with CUDA ",
        VersionText(CUDART_VERSION),
        " has no kernels. Use another card, or build against a wheel that has them.");
  }
  return absl::StrCat("failed a trial: ", error,
                      ". Check it with nvidia-smi, then restart the agent.");
}

}  // namespace ballast
