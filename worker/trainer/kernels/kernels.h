// The arithmetic of a step, in two sets that compute the same: LibTorch's operators, and the fused
// kernels. Activations are [tokens, width] and contiguous, unless a comment says otherwise.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "worker/trainer/base/torch.h"
#include "worker/trainer/kernels/norm_options.h"
#include "worker/trainer/kernels/quantizer.h"

namespace ballast {

struct MatmulOptions {
  // Whether the result is added to what is there.
  bool adds = false;
  double factor = 1;
};

// One piece of a parameter, padded to whole blocks.
struct UpdateSlice {
  at::Tensor weights;
  at::Tensor gradient;
  // If defined, it gets the new weights in its own type.
  at::Tensor cast;
  // The first and second moments: fp32 values, or codes if there are scales.
  std::array<at::Tensor, 2> moments;
  std::array<at::Tensor, 2> scales;
  bool decays = false;

  bool quantized() const { return scales[0].defined(); }
};

struct UpdateRates {
  // From 1.
  int step = 1;
  double learning_rate = 0;
  // The clipping factor over the loss scale.
  double gradient_factor = 1;
  std::array<double, 2> betas = {};
  double epsilon = 0;
  double weight_decay = 0;
};

class Kernels {
 public:
  explicit Kernels(at::Device device);
  virtual ~Kernels() = default;

  at::Device device() const { return device_; }
  const Quantizer& quantizer(int moment) const { return quantizers_[moment]; }

  // Sums in fp32. `out` has the factors' type or is fp32. Each may be transposed, or a run of
  // another matrix's columns.
  void Multiply(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                const MatmulOptions& options) const {
    if (out.stride(1) == 1) return MultiplyIntoRows(out, a, b, options);
    MultiplyIntoRows(out.t(), b.t(), a.t(), options);
  }
  at::Tensor Matmul(const at::Tensor& a, const at::Tensor& b, double factor = 1) const {
    at::Tensor out = at::empty({a.size(0), b.size(1)}, a.options());
    MultiplyIntoRows(out, a, b, {.factor = factor});
    return out;
  }

  // If `residual` is defined, it is first added to `x`, in place.
  virtual at::Tensor RmsNorm(const at::Tensor& x, const at::Tensor& residual,
                             const at::Tensor& weight, const NormOptions& options) const = 0;
  // The gradient of `x`, plus `residual` if that is defined; the gradient of `weight`; and the
  // forward pass's result again. It may spoil `gradient`.
  virtual std::array<at::Tensor, 3> RmsNormBackward(const at::Tensor& gradient, const at::Tensor& x,
                                                    const at::Tensor& residual,
                                                    const at::Tensor& weight,
                                                    const NormOptions& options) const = 0;

  // RoPE in place, on whole heads that may be a run of columns. `cos` and `sin` are fp32, with a
  // column for each pair of a head. Direction -1 is the backward pass of direction 1.
  virtual void Rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                      int direction) const = 0;

  // A row of `joined` holds the gates, then as many values.
  virtual at::Tensor SwiGlu(const at::Tensor& joined) const = 0;
  // Replaces `joined` by its gradient, and returns the forward pass's result again. It may spoil
  // `gradient`.
  virtual at::Tensor SwiGluBackward(const at::Tensor& gradient, const at::Tensor& joined) const = 0;

  // Each row's loss, in fp32. Given a factor, it replaces the logits by that times their gradient.
  virtual at::Tensor CrossEntropy(const at::Tensor& logits, const at::Tensor& targets,
                                  std::optional<double> factor) const = 0;

  // For each block of a flat fp32 buffer, the sum of its squares: not finite if any value is not.
  virtual at::Tensor BlockSquares(const at::Tensor& values) const = 0;

  // It may spoil the gradients.
  virtual void AdamW(std::span<const UpdateSlice> slices, const UpdateRates& rates) const = 0;

  // All the values of a matrix of format/nf4.h's groups, flat.
  virtual at::Tensor Dequantize(const at::Tensor& groups, at::ScalarType type) const = 0;
  // Each block's largest magnitude, with a row for each group.
  at::Tensor Nf4Scales(const at::Tensor& groups) const;

 protected:
  const at::Tensor& nf4_levels() const { return nf4_levels_; }
  const at::Tensor& nf4_scale_book() const { return nf4_scale_book_; }
  virtual void MultiplyIntoRows(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                                const MatmulOptions& options) const = 0;

 private:
  at::Device device_;
  std::array<Quantizer, 2> quantizers_;
  at::Tensor nf4_levels_;
  at::Tensor nf4_scale_book_;
};

// By the value of training.kernels.
std::unique_ptr<Kernels> ChooseKernels(std::string_view choice, at::Device device);

}  // namespace ballast
