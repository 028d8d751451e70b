#include "common/status.h"
#include "worker/trainer/device/cuda.h"

namespace ballast {

std::vector<v1::Gpu> ListGpus() { return {}; }

absl::StatusOr<CudaDevice> OpenCuda(c10::DeviceIndex /*index*/, int64_t /*limit_bytes*/) {
  return Invalid(
      "This ballast-trainer was built without CUDA. Build it with BALLAST_BACKEND=cuda, or set "
      "resources.device to cpu.");
}

int64_t PeakCudaTensorBytes(c10::DeviceIndex /*index*/) { return 0; }

v1::RankFailure::Memory RefusedCudaAllocation() { return {}; }

void PinForCuda(std::span<char> /*memory*/) {}

std::function<void()> PlanCudaCopy(const std::vector<at::Tensor>& /*tensors*/, char* /*out*/) {
  return {};
}

void RunOnCuda(const fused::Work& /*work*/, int64_t /*rows*/) {}

c10::intrusive_ptr<c10d::Backend> MakeNcclBackend(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                                  int /*rank*/, int /*ranks*/,
                                                  const std::string& /*address*/,
                                                  std::chrono::milliseconds /*timeout*/) {
  return {};
}

}  // namespace ballast
