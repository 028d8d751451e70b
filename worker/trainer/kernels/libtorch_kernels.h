#pragma once

#include "worker/trainer/kernels/kernels.h"

namespace ballast {

// LibTorch's own operators: the plain path, which the fused kernels are tested against.
class LibTorchKernels : public Kernels {
 public:
  using Kernels::Kernels;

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

 protected:
  void MultiplyIntoRows(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                        const MatmulOptions& options) const override;

 private:
  void UpdateQuantized(const UpdateSlice& slice, const UpdateRates& rates) const;
};

}  // namespace ballast
