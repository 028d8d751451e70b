// Causal attention within each of a micro-batch's rows, through LibTorch's flash or cuDNN kernels.
#pragma once

#include <vector>

#include "worker/trainer/base/torch.h"

namespace ballast {

// Rows that lie end to end.
struct RowBounds {
  std::vector<int64_t> lengths;
  // On the device, in int32: where each row starts, and then where the last ends.
  at::Tensor starts;
};

struct AttentionOptions {
  int64_t heads = 0;
  int64_t key_value_heads = 0;
  double scale = 1;
  // How many tokens back each sees, its own included; 0 for all.
  int64_t window = 0;
  double dropout = 0;
  bool has_cuda_flash = false;
  // Whether Backward will be called.
  bool differentiates = false;
};

// One forward pass, and what its backward pass needs.
class Attention {
 public:
  explicit Attention(const AttentionOptions& options) : options_(options) {}

  // A row of `joined` holds a token's queries, keys and values. The result is as wide as the
  // queries. Neither may be changed until Backward has returned.
  at::Tensor Forward(const at::Tensor& joined, const RowBounds& rows);
  // The gradient of `joined`.
  at::Tensor Backward(const at::Tensor& gradient) const;

 private:
  // The queries, keys and values of some tokens, each [tokens, heads, size].
  std::vector<at::Tensor> Split(const at::Tensor& joined) const;
  std::vector<at::Tensor> TakeLeaves(const at::Tensor& joined);
  at::Tensor AttendEqualRows(const at::Tensor& joined, int64_t length, bool takes_groups);
  at::Tensor AttendAnyRows(const at::Tensor& joined, const RowBounds& rows);

  AttentionOptions options_;
  // For each call of LibTorch: three leaves, and a result of [tokens, heads, size].
  std::vector<at::Tensor> leaves_;
  std::vector<at::Tensor> results_;
};

}  // namespace ballast
