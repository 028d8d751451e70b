#include "common/base/status.h"
#include "worker/trainer/device/cuda.h"

namespace ballast {

namespace {

constexpr char kNoCuda[] =
    "This ballast-trainer was built without CUDA. Build it with BALLAST_BACKEND=cuda.";

}  // namespace

v1::DeviceList ListGpus() {
  v1::DeviceList list;
  list.add_problems(kNoCuda);
  return list;
}

absl::StatusOr<v1::Gpu> DescribeGpu(int /*index*/) { return Invalid(kNoCuda); }

std::string TryGpu(int /*index*/) { return kNoCuda; }

absl::StatusOr<v1::Gpu> OpenCuda(c10::DeviceIndex index) { return DescribeGpu(index); }

int64_t CudaRoomBytes(c10::DeviceIndex /*index*/) { return 0; }

void LimitCudaTensors(c10::DeviceIndex /*index*/, int64_t /*limit_bytes*/) {}

at::Tensor MakePinned(int64_t /*elements*/, at::ScalarType /*type*/) { return {}; }

int64_t PeakCudaTensorBytes(c10::DeviceIndex /*index*/) { return 0; }

v1::RankFailure::Memory RefusedCudaAllocation() { return {}; }

std::unique_ptr<HostCopy> MakeCudaCopy(const std::vector<at::Tensor>& /*tensors*/,
                                       std::span<char> /*out*/) {
  return {};
}

at::Tensor ReadFromCuda(const at::Tensor& /*values*/) { return {}; }

void RunOnCuda(const fused::Work& /*work*/, int64_t /*rows*/) {}

c10::intrusive_ptr<c10d::Backend> MakeNcclBackend(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                                  int /*rank*/, int /*ranks*/,

                                                  std::chrono::milliseconds /*timeout*/) {
  return {};
}

}  // namespace ballast
