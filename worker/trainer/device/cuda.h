// Everything that needs CUDA's headers. The build picks cuda*.cc or no_cuda.cc.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "ballast/v1/rank.pb.h"
#include "worker/trainer/base/torch.h"
#include "worker/trainer/device/host_copy.h"
#include "worker/trainer/kernels/fused/work.h"

namespace ballast {

// With the problems that keep CUDA from showing them.
v1::DeviceList ListGpus();
absl::StatusOr<v1::Gpu> DescribeGpu(int index);
// Computes on it. Empty if that works; otherwise the rest of a sentence that begins with its name.
std::string TryGpu(int index);

// Makes it this process's device.
absl::StatusOr<v1::Gpu> OpenCuda(c10::DeviceIndex index);

// These need a device that OpenCuda has opened.
//
// What its tensors could take: what they have, and what is free now, less a reserve.
int64_t CudaRoomBytes(c10::DeviceIndex index);
void LimitCudaTensors(c10::DeviceIndex index, int64_t limit_bytes);
// Flat, and on the host. LibTorch's own would be rounded up to a power of two. It lasts as long as
// the process: freeing it waits for the device, which may be waiting for a rank that has died.
at::Tensor MakePinned(int64_t elements, at::ScalarType type);
int64_t PeakCudaTensorBytes(c10::DeviceIndex index);
// The last allocation that the caching allocator refused; all zero if there was none.
v1::RankFailure::Memory RefusedCudaAllocation();
// On a stream of its own. It pins `out` for good.
std::unique_ptr<HostCopy> MakeCudaCopy(const std::vector<at::Tensor>& tensors, std::span<char> out);
// As Device::Read.
at::Tensor ReadFromCuda(const at::Tensor& values);
// Queues rows 0 to `rows` of a fused kernel.
void RunOnCuda(const fused::Work& work, int64_t rows);
c10::intrusive_ptr<c10d::Backend> MakeNcclBackend(const c10::intrusive_ptr<c10d::Store>& store,
                                                  int rank, int ranks,
                                                  std::chrono::milliseconds timeout);

}  // namespace ballast
