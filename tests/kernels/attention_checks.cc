#include <cmath>

#include "tests/kernels/checks.h"
#include "worker/trainer/kernels/attention.h"

namespace ballast {
namespace {

constexpr int64_t kHeads = 6;
constexpr int64_t kKeyHeads = 2;
constexpr double kScale = 0.1;

at::Tensor AttendToOneRow(const at::Tensor& row, int64_t window) {
  const auto parts = row.unflatten(1, {kHeads + (2 * kKeyHeads), -1})
                         .transpose(0, 1)
                         .split_with_sizes({kHeads, kKeyHeads, kKeyHeads});
  const at::Tensor places = at::arange(row.size(0));
  const at::Tensor back = places.unsqueeze(1) - places;
  const at::Tensor hidden = back.lt(0).logical_or(back.ge(window > 0 ? window : row.size(0)));
  const at::Tensor scores = parts[0].matmul(parts[1].repeat_interleave(kHeads / kKeyHeads, 0).mT());
  return (scores * kScale)
      .masked_fill(hidden, -INFINITY)
      .softmax(-1)
      .matmul(parts[2].repeat_interleave(kHeads / kKeyHeads, 0))
      .transpose(0, 1)
      .flatten(1);
}

void ExpectRowsApart(const Subject& s, const std::vector<int64_t>& lengths, int64_t window) {
  std::vector<int64_t> starts = {0};
  for (const int64_t length : lengths) starts.push_back(starts.back() + length);
  // Flash attention on a GPU takes only the first size.
  for (const int64_t size : {64, 12}) {
    const at::Tensor joined = s.Random({starts.back(), (kHeads + (2 * kKeyHeads)) * size});
    const at::Tensor gradient = s.Random({starts.back(), kHeads * size});
    std::vector<at::Tensor> rows = joined.split_with_sizes(lengths);
    for (at::Tensor& row : rows) row = AttendToOneRow(row, window);
    const at::Tensor wanted = at::cat(rows);

    Attention attention({.heads = kHeads,
                         .key_value_heads = kKeyHeads,
                         .scale = kScale,
                         .window = window,
                         .has_cuda_flash = s.has_cuda_flash,
                         .differentiates = true});
    const RowBounds bounds{.lengths = lengths, .starts = s.Put(at::tensor(starts), at::kInt)};
    s.ExpectNear(attention.Forward(s.Put(joined), bounds), wanted, "the result");
    // A GPU also rounds the probabilities, their gradients and each head's share of the keys'.
    const double roundings = s.kernels.device().is_cpu() || s.type == at::kFloat ? 1 : 3;
    s.ExpectNear(attention.Backward(s.Put(gradient)),
                 torch::autograd::grad({wanted}, {joined}, {gradient}).front(), "the gradient",
                 roundings);
  }
}

}  // namespace

std::vector<Check> AttentionChecks() {
  return {
      {"attention keeps equal rows apart",
       [](auto& s) {
         ExpectRowsApart(s, {40, 40, 40}, 0);
         ExpectRowsApart(s, {128, 128}, 0);
       }},
      {"attention keeps unequal rows apart",
       [](auto& s) { ExpectRowsApart(s, {7, 33, 33, 2, 140}, 0); }},
      {"attention keeps to its window", [](auto& s) { ExpectRowsApart(s, {50, 9, 10, 11}, 10); }},
  };
}

}  // namespace ballast
