// The operations whose best form depends on the device.
//
// LibTorch's 16-bit products on the CPU are over ten times slower than fp32's.
// So there they are widened, computed and rounded back, which is also what
// tensor cores do: overflow behaves alike on both devices.
#pragma once

#include <cstdint>

#include "worker/trainer/torch.h"

namespace ballast {

// x times the transpose of `weight`, plus `bias` if it is defined.
at::Tensor Linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias = {});

// Rows of `table`. Their gradients are summed in fp32. `padding_id` may be -1.
at::Tensor Embed(const at::Tensor& table, const at::Tensor& ids, int64_t padding_id);

at::Tensor RmsNorm(const at::Tensor& x, const at::Tensor& weight, double epsilon);

struct AttentionOptions {
  double scale = 1;
  // How many tokens back each sees, its own included; 0 for all.
  int64_t window = 0;
  double dropout = 0;
};

// Causal attention on [rows, length, heads, size]; keys and values may have fewer
// heads. The result is [rows, length, heads * size].
at::Tensor Attend(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                  const AttentionOptions& options);

}  // namespace ballast
