// Everything that needs CUDA's headers. The build picks cuda.cc or no_cuda.cc.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "ballast/v1/rank.pb.h"
#include "worker/trainer/kernels/fused/work.h"
#include "worker/trainer/torch.h"

namespace ballast {

struct CudaDevice {
  int64_t memory_bytes = 0;
  // So it has bf16 and flash attention.
  bool is_ampere_or_later = false;
};

// Empty where there is no driver or no GPU.
std::vector<v1::Gpu> ListGpus();

// Makes it this process's device, and limits its tensors if `limit_bytes` is not 0.
absl::StatusOr<CudaDevice> OpenCuda(c10::DeviceIndex index, int64_t limit_bytes);

// These need a device that OpenCuda has opened.
int64_t PeakCudaTensorBytes(c10::DeviceIndex index);
// The last allocation that the caching allocator refused; all zero if there was none.
v1::RankFailure::Memory RefusedCudaAllocation();
// Locks host memory for good, so that copies to it run beside kernels. If it cannot, they are
// slower.
void PinForCuda(std::span<char> memory);
// As Device::PlanCopyToHost, on a stream of its own.
std::function<void()> PlanCudaCopy(const std::vector<at::Tensor>& tensors, char* out);
// Queues rows 0 to `rows` of a fused kernel.
void RunOnCuda(const fused::Work& work, int64_t rows);
c10::intrusive_ptr<c10d::Backend> MakeNcclBackend(const c10::intrusive_ptr<c10d::Store>& store,
                                                  int rank, int ranks, const std::string& address,
                                                  std::chrono::milliseconds timeout);

}  // namespace ballast
