#include "worker/trainer/kernels/fused_kernels.h"

#include <algorithm>
#include <cmath>

#include "common/base/units.h"
#include "worker/trainer/base/activity.h"
#include "worker/trainer/device/cuda.h"
#include "worker/trainer/kernels/choices.h"

namespace ballast {
namespace {

static_assert(kBlock == fused::kBlockValues);

fused::Number NumberOf(const at::Tensor& x) {
  if (x.scalar_type() == at::kFloat) return fused::Number::kFloat;
  return x.scalar_type() == at::kHalf ? fused::Number::kHalf : fused::Number::kBFloat16;
}

// Null for an undefined tensor.
template <typename T = void>
T* Data(const at::Tensor& x) {
  if (!x.defined()) return nullptr;
  TORCH_INTERNAL_ASSERT(x.is_contiguous());
  return static_cast<T*>(x.data_ptr());
}

int Width(const at::Tensor& x) { return static_cast<int>(x.size(1)); }

// Runs the tasks on LibTorch's threads. at::parallel_for would need this file built with the very
// OpenMP that LibTorch was; an iterator's loop is inside the library.
void Share(int64_t tasks, c10::function_ref<void(int64_t)> run) {
  if (tasks <= 1 || at::get_num_threads() == 1) {
    for (int64_t task = 0; task < tasks; ++task) run(task);
    return;
  }
  const at::Tensor numbers = at::arange(tasks, at::kLong);
  at::TensorIteratorConfig().add_const_input(numbers).build().for_each(
      [&](char** data, const int64_t* /*strides*/, int64_t count) {
        for (int64_t i = 0; i < count; ++i) run(reinterpret_cast<const int64_t*>(data[0])[i]);
      },
      /*grain_size=*/1);
}

// The size of `parts` even parts of `whole`, as a multiple of `unit`.
int64_t PartOf(int64_t whole, int64_t parts, int64_t unit) {
  return CeilDiv(CeilDiv(whole, parts), unit) * unit;
}

}  // namespace

void FusedKernels::Run(const fused::Work& work, int64_t rows, int64_t width) const {
  if (!device().is_cpu()) return RunOnCuda(work, rows);
  // Fewer values would not pay for waking a thread.
  const int64_t each = CeilDiv(1 << 15, width);
  Share(CeilDiv(rows, each),
        [&](int64_t task) { cpu_.run_rows(work, task * each, std::min(rows, (task + 1) * each)); });
}

void FusedKernels::MultiplyIntoRows(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                                    const MatmulOptions& options) const {
  if (!device().is_cpu()) return LibTorchKernels::MultiplyIntoRows(out, a, b, options);
  const auto matrix = [](const at::Tensor& x) {
    TORCH_INTERNAL_ASSERT(x.numel() > 0 && (x.stride(0) == 1 || x.stride(1) == 1));
    return fused::Matmul::Matrix{x.data_ptr(), x.stride(0), x.stride(1)};
  };
  const fused::Matmul matmul{.type = NumberOf(a),
                             .wide = out.scalar_type() == at::kFloat,
                             .adds = options.adds,
                             .factor = static_cast<float>(options.factor),
                             .depth = a.size(1),
                             .a = matrix(a),
                             .b = matrix(b),
                             .out = matrix(out)};
  using Task = fused::Matmul::Task;
  const int64_t width = PartOf(out.size(1), CeilDiv(out.size(1), Task::kMostColumns), 48);
  const int64_t across = CeilDiv(out.size(1), width);
  // As many tasks for each thread.
  const int64_t threads = at::get_num_threads();
  int64_t down = CeilDiv(out.size(0), Task::kMostRows);
  while (down * across < 8 * threads && down * across % threads != 0) ++down;
  const int64_t height = PartOf(out.size(0), down, 32);
  Share(CeilDiv(out.size(0), height) * across, [&](int64_t task) {
    const int64_t row = task / across * height;
    const int64_t column = task % across * width;
    cpu_.run_matmul(matmul, {.row = row,
                             .column = column,
                             .rows = static_cast<int>(std::min(height, out.size(0) - row)),
                             .columns = static_cast<int>(std::min(width, out.size(1) - column))});
  });
}

at::Tensor FusedKernels::RmsNorm(const at::Tensor& x, const at::Tensor& residual,
                                 const at::Tensor& weight, const NormOptions& options) const {
  at::Tensor out = at::empty_like(x);
  Run(fused::RmsNorm{.type = NumberOf(x),
                     .width = Width(x),
                     .epsilon = static_cast<float>(options.epsilon),
                     .offset = static_cast<float>(options.offset),
                     .x = Data(x),
                     .residual = Data(residual),
                     .weight = Data(weight),
                     .out = Data(out)},
      x.size(0), Width(x));
  return out;
}

std::array<at::Tensor, 3> FusedKernels::RmsNormBackward(const at::Tensor& gradient,
                                                        const at::Tensor& x,
                                                        const at::Tensor& residual,
                                                        const at::Tensor& weight,
                                                        const NormOptions& options) const {
  constexpr int kTokens = fused::RmsNormBackward::kTokens;
  const at::Tensor out = at::empty_like(x);
  const at::Tensor parts =
      at::empty({CeilDiv(x.size(0), kTokens), x.size(1)}, x.options().dtype(at::kFloat));
  Run(fused::RmsNormBackward{.type = NumberOf(x),
                             .width = Width(x),
                             .epsilon = static_cast<float>(options.epsilon),
                             .offset = static_cast<float>(options.offset),
                             .tokens = x.size(0),
                             .gradient = Data(gradient),
                             .x = Data(x),
                             .weight = Data(weight),
                             .residual = Data(residual),
                             .out = Data(out),
                             .weight_gradient_parts = Data<float>(parts)},
      parts.size(0), kTokens * x.size(1));
  return {out, parts.sum(0), gradient};
}

void FusedKernels::Rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                          int direction) const {
  Run(fused::Rotate{.type = NumberOf(x),
                    .heads = Width(x) / (2 * Width(cos)),
                    .pairs = Width(cos),
                    .direction = static_cast<float>(direction),
                    .stride = x.stride(0),
                    .x = x.data_ptr(),
                    .cos = Data<float>(cos),
                    .sin = Data<float>(sin)},
      x.size(0), Width(x));
}

at::Tensor FusedKernels::SwiGlu(const at::Tensor& joined) const {
  at::Tensor out = at::empty({joined.size(0), joined.size(1) / 2}, joined.options());
  Run(
      fused::SwiGlu{
          .type = NumberOf(out), .width = Width(out), .joined = Data(joined), .out = Data(out)},
      out.size(0), Width(out));
  return out;
}

at::Tensor FusedKernels::SwiGluBackward(const at::Tensor& gradient,
                                        const at::Tensor& joined) const {
  Run(fused::SwiGluBackward{.type = NumberOf(joined),
                            .width = Width(gradient),
                            .joined = Data(joined),
                            .gradient = Data(gradient)},
      gradient.size(0), Width(gradient));
  return gradient;
}

at::Tensor FusedKernels::CrossEntropy(const at::Tensor& logits, const at::Tensor& targets,
                                      std::optional<double> factor) const {
  at::Tensor losses = at::empty({logits.size(0)}, logits.options().dtype(at::kFloat));
  Run(fused::CrossEntropy{.type = NumberOf(logits),
                          .width = Width(logits),
                          .differentiates = factor.has_value(),
                          .factor = static_cast<float>(factor.value_or(0)),
                          .logits = Data(logits),
                          .targets = Data<int64_t>(targets),
                          .losses = Data<float>(losses)},
      logits.size(0), Width(logits));
  return losses;
}

at::Tensor FusedKernels::BlockSquares(const at::Tensor& values) const {
  at::Tensor sums = at::empty({values.numel() / kBlock}, values.options());
  Run(
      fused::BlockSquares{
          .type = fused::Number::kFloat, .values = Data<float>(values), .sums = Data<float>(sums)},
      sums.numel(), kBlock);
  return sums;
}

void FusedKernels::AdamW(std::span<const UpdateSlice> slices, const UpdateRates& rates) const {
  const auto narrow = [](double value) { return static_cast<float>(value); };
  const auto correction = [&](int moment) { return 1 - std::pow(rates.betas[moment], rates.step); };
  for (const UpdateSlice& slice : slices) {
    const auto moment = [&](int which) {
      return fused::Moment{
          .values = slice.quantized() ? nullptr : Data<float>(slice.moments[which]),
          .codes = Data<uint8_t>(slice.moments[which]),
          .scales = Data<float>(slice.scales[which]),
          .book = Data<float>(quantizer(which).book()),
          .borders = Data<float>(quantizer(which).borders())};
    };
    Run(fused::AdamW{.type = NumberOf(slice.cast.defined() ? slice.cast : slice.weights),
                     .rates = {.gradient_factor = narrow(rates.gradient_factor),
                               .kept = narrow(slice.decays
                                                  ? 1 - (rates.learning_rate * rates.weight_decay)
                                                  : 1),
                               .one_less_beta1 = narrow(1 - rates.betas[0]),
                               .beta2 = narrow(rates.betas[1]),
                               .one_less_beta2 = narrow(1 - rates.betas[1]),
                               .epsilon = narrow(rates.epsilon),
                               .step_size = narrow(rates.learning_rate / correction(0)),
                               .deviation_factor = narrow(1 / std::sqrt(correction(1)))},
                     .weights = Data<float>(slice.weights),
                     .gradient = Data<float>(slice.gradient),
                     .first = moment(0),
                     .second = moment(1),
                     .copy = Data(slice.cast)},
        slice.weights.numel() / kBlock, kBlock);
    // On the host, a large model's update takes seconds.
    NoteMove();
  }
}

at::Tensor FusedKernels::Dequantize(const at::Tensor& groups, at::ScalarType type) const {
  at::Tensor out = at::empty({groups.size(0) * nf4::kGroupValues}, groups.options().dtype(type));
  Run(fused::Dequantize{.type = NumberOf(out),
                        .group_bytes = Width(groups),
                        .groups = Data<uint8_t>(groups),
                        .levels = Data<float>(nf4_levels()),
                        .book = Data<float>(nf4_scale_book()),
                        .out = Data(out)},
      groups.size(0), nf4::kGroupValues);
  return out;
}

}  // namespace ballast
