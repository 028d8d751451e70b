// Runs the kernels of work.h on a GPU: one block of threads for each row.
#include <cuda_runtime.h>

#include "worker/trainer/kernels/fused/work.h"

namespace ballast::fused {
namespace {

constexpr int kWarp = 32;

template <int kLanes>
struct BlockTeam {
  static_assert(kLanes % kWarp == 0);
  float* scratch;
  // One for each warp.
  float* partial;

  BALLAST_KERNEL bool leads() const { return threadIdx.x == 0; }
  BALLAST_KERNEL void Sync() const { __syncthreads(); }

  template <typename Function>
  BALLAST_KERNEL void Each(int count, const Function& function) const {
#pragma unroll 4
    for (int i = static_cast<int>(threadIdx.x); i < count; i += kLanes) function(i);
  }

  template <typename Function, typename Join>
  BALLAST_KERNEL float Reduce(int count, float value, const Function& function,
                              const Join& join) const {
    Each(count, [&](int i) { value = join(value, function(i)); });
    for (int apart = kWarp / 2; apart > 0; apart /= 2) {
      value = join(value, __shfl_xor_sync(0xFFFFFFFF, value, apart));
    }
    // A slower warp may still be reading the last reduction's.
    __syncthreads();
    if (threadIdx.x % kWarp == 0) partial[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = partial[0];
    for (int warp = 1; warp < kLanes / kWarp; ++warp) value = join(value, partial[warp]);
    return value;
  }

  template <typename Function>
  BALLAST_KERNEL float Sum(int count, const Function& function) const {
    return Reduce(count, 0, function, [](float a, float b) { return a + b; });
  }

  template <typename Function>
  BALLAST_KERNEL float Max(int count, const Function& function) const {
    return Reduce(count, -INFINITY, function, [](float a, float b) { return b > a ? b : a; });
  }
};

template <typename T, typename Kernel>
__global__ void __launch_bounds__(Kernel::kLanes) RunRow(const Kernel kernel) {
  __shared__ float scratch[kScratchValues];
  __shared__ float partial[Kernel::kLanes / kWarp];
  kernel.template Row<T>(BlockTeam<Kernel::kLanes>{scratch, partial}, blockIdx.x);
}

template <typename Kernel>
void Launch(Kernel kernel, unsigned rows, cudaStream_t stream) {
  void* argument = &kernel;
  WithType(kernel.type, [&](auto value) {
    cudaLaunchKernel(RunRow<decltype(value), Kernel>, rows, Kernel::kLanes, &argument, 0, stream);
  });
}

}  // namespace

int LaunchRows(const Work& work, int64_t rows, void* stream) {
  if (rows == 0) return cudaSuccess;
  std::visit(
      [&](const auto& kernel) {
        Launch(kernel, static_cast<unsigned>(rows), static_cast<cudaStream_t>(stream));
      },
      work);
  return cudaGetLastError();
}

}  // namespace ballast::fused
