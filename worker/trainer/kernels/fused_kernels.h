#pragma once

#include "worker/trainer/kernels/fused/cpu.h"
#include "worker/trainer/kernels/libtorch_kernels.h"

namespace ballast {

// Hands tensors to the kernels in fused/. A GPU's matmuls stay cuBLAS's. On a CPU, the
// rows and blocks of a result are shared among the threads.
class FusedKernels final : public LibTorchKernels {
 public:
  FusedKernels(at::Device device, const fused::InstructionSet& cpu)
      : LibTorchKernels(device), cpu_(cpu) {}

  at::Tensor RmsNorm(const at::Tensor& x, const at::Tensor& residual, const at::Tensor& weight,
                     const NormOptions& options) const override;
  std::array<at::Tensor, 3> RmsNormBackward(const at::Tensor& gradient, const at::Tensor& x,
                                            const at::Tensor& residual, const at::Tensor& weight,
                                            const NormOptions& options) const override;
  void Rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
              int direction) const override;
  at::Tensor SwiGlu(const at::Tensor& joined) const override;
  at::Tensor SwiGluBackward(const at::Tensor& gradient, const at::Tensor& joined) const override;
  at::Tensor CrossEntropy(const at::Tensor& logits, const at::Tensor& targets,
                          std::optional<double> factor) const override;
  at::Tensor BlockSquares(const at::Tensor& values) const override;
  void AdamW(std::span<const UpdateSlice> slices, const UpdateRates& rates) const override;
  at::Tensor Dequantize(const at::Tensor& groups, at::ScalarType type) const override;

 private:
  void MultiplyIntoRows(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                        const MatmulOptions& options) const override;
  // Each row works on about `width` values.
  void Run(const fused::Work& work, int64_t rows, int64_t width) const;

  fused::InstructionSet cpu_;
};

}  // namespace ballast
