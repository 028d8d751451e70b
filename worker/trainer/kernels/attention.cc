#include "worker/trainer/kernels/attention.h"

#include <algorithm>

#include "worker/trainer/kernels/choices.h"

namespace ballast {

std::vector<at::Tensor> Attention::Split(const at::Tensor& joined) const {
  const int64_t keys = options_.key_value_heads;
  return joined.unflatten(1, {options_.heads + (2 * keys), -1})
      .split_with_sizes({options_.heads, keys, keys}, 1);
}

std::vector<at::Tensor> Attention::TakeLeaves(const at::Tensor& joined) {
  std::vector<at::Tensor> parts = Split(joined);
  for (at::Tensor& part : parts) {
    part = leaves_.emplace_back(part.detach().requires_grad_(options_.differentiates));
  }
  return parts;
}

at::Tensor Attention::AttendEqualRows(const at::Tensor& joined, int64_t length, bool takes_groups) {
  std::vector<at::Tensor> parts = TakeLeaves(joined);
  for (at::Tensor& part : parts) {
    if (!takes_groups) {
      part = part.unsqueeze(2).expand({-1, -1, options_.heads / part.size(1), -1}).flatten(1, 2);
    }
    part = part.unflatten(0, {-1, length}).transpose(1, 2);
  }
  std::optional<at::Tensor> visible;
  if (options_.window > 0 && options_.window < length) {
    visible = at::ones({length, length}, joined.options().dtype(at::kBool))
                  .tril_()
                  .triu_(1 - options_.window);
  }
  return at::scaled_dot_product_attention(parts[0], parts[1], parts[2], visible, options_.dropout,
                                          /*is_causal=*/!visible, options_.scale,
                                          /*enable_gqa=*/parts[0].size(1) != parts[1].size(1))
      .transpose(1, 2)
      .flatten(0, 1);
}

at::Tensor Attention::AttendAnyRows(const at::Tensor& joined, const RowBounds& rows) {
  const std::vector<at::Tensor> parts = TakeLeaves(joined);
  const int64_t longest = std::ranges::max(rows.lengths);
  return std::get<0>(at::_flash_attention_forward(
      parts[0], parts[1], parts[2], rows.starts, rows.starts, longest, longest, options_.dropout,
      /*is_causal=*/true, /*return_debug_mask=*/false, options_.scale,
      /*window_size_left=*/options_.window - 1, /*window_size_right=*/0));
}

at::Tensor Attention::Forward(const at::Tensor& joined, const RowBounds& rows) {
  const int64_t size = joined.size(1) / (options_.heads + (2 * options_.key_value_heads));
  const bool flash =
      options_.has_cuda_flash && FlashTakes(joined.scalar_type() != at::kFloat, size);
  const auto [shortest, longest] = std::ranges::minmax(rows.lengths);
  // The other path may choose cuDNN, which builds a plan for each shape: it gets those that recur.
  const bool regular = shortest == longest && longest % 128 == 0 &&
                       (options_.window == 0 || options_.window >= longest);
  if (flash && !regular) {
    results_.push_back(AttendAnyRows(joined, rows));
  } else {
    // Most CPUs are many times slower in 16 bits.
    const at::Tensor all = joined.is_cpu() ? joined.to(at::kFloat) : joined;
    int64_t start = 0;
    for (auto row = rows.lengths.begin(); row != rows.lengths.end();) {
      const auto end = std::find_if(row, rows.lengths.end(), [&](int64_t n) { return n != *row; });
      const int64_t tokens = (end - row) * *row;
      // A GPU's other fast kernels need a key for each query.
      results_.push_back(
          AttendEqualRows(all.narrow(0, start, tokens), *row, flash || all.is_cpu()));
      start += tokens;
      row = end;
    }
  }
  const at::NoGradGuard outside_the_graph;
  const at::Tensor result = results_.size() == 1 ? results_.front().detach() : at::cat(results_);
  return result.to(joined.scalar_type()).flatten(1).contiguous();
}

at::Tensor Attention::Backward(const at::Tensor& gradient) const {
  std::vector<at::Tensor> gradients;
  int64_t start = 0;
  for (const at::Tensor& result : results_) {
    gradients.push_back(
        gradient.narrow(0, start, result.size(0)).to(result.scalar_type()).view(result.sizes()));
    start += result.size(0);
  }
  gradients = torch::autograd::grad(results_, leaves_, gradients);
  const int64_t width = (options_.heads + (2 * options_.key_value_heads)) * results_[0].size(2);
  at::Tensor joined = at::empty({gradient.size(0), width}, gradient.options());
  start = 0;
  for (auto next = gradients.begin(); next != gradients.end();) {
    const int64_t tokens = next->size(0);
    for (const at::Tensor& part : Split(joined.narrow(0, start, tokens))) part.copy_(*next++);
    start += tokens;
  }
  return joined;
}

}  // namespace ballast
