#include "worker/trainer/kernels/libtorch_kernels.h"

#include "worker/trainer/format/nf4.h"
#include "worker/trainer/kernels/choices.h"

namespace ballast {
namespace {

// The slices have fp32 moments, and all decay or none does.
void UpdateTogether(const std::vector<UpdateSlice>& slices, const UpdateRates& rates) {
  if (slices.empty()) return;
  std::array<std::vector<at::Tensor>, 4> lists;
  for (const UpdateSlice& slice : slices) {
    lists[0].push_back(slice.weights);
    lists[1].push_back(slice.gradient);
    lists[2].push_back(slice.moments[0]);
    lists[3].push_back(slice.moments[1]);
  }
  const auto number = [&](double value) { return at::full({}, value, lists[0].front().options()); };
  at::_fused_adamw_(lists[0], lists[1], lists[2], lists[3], /*max_exp_avg_sqs=*/{},
                    std::vector<at::Tensor>(slices.size(), number(rates.step)), rates.learning_rate,
                    rates.betas[0], rates.betas[1], slices.front().decays ? rates.weight_decay : 0,
                    rates.epsilon, /*amsgrad=*/false, /*maximize=*/false,
                    /*grad_scale=*/number(1 / rates.gradient_factor));
}

at::Tensor Normed(const at::Tensor& x, const at::Tensor& weight, const NormOptions& options) {
  if (options.offset == 0) return at::rms_norm(x, weight.sizes(), weight, options.epsilon);
  const at::Tensor shifted = weight.to(at::kFloat) + options.offset;
  return at::rms_norm(x.to(at::kFloat), weight.sizes(), shifted, options.epsilon)
      .to(x.scalar_type());
}

}  // namespace

void LibTorchKernels::MultiplyIntoRows(const at::Tensor& out, const at::Tensor& a,
                                       const at::Tensor& b, const MatmulOptions& options) const {
  at::Tensor sum = out;
  const int kept = options.adds ? 1 : 0;
  if (a.is_cpu() && a.scalar_type() != at::kFloat) {
    // The CPU's 16-bit matmuls are over ten times slower than widened ones, which are also what
    // tensor cores compute.
    const at::Tensor wide = at::mm(a.to(at::kFloat), b.to(at::kFloat));
    options.adds ? out.add_(wide, options.factor) : out.copy_(wide.mul_(options.factor));
  } else if (out.scalar_type() == a.scalar_type()) {
    out.addmm_(a, b, kept, options.factor);
  } else {
    at::addmm_out(sum, out, a, b, at::kFloat, kept, options.factor);
  }
}

at::Tensor LibTorchKernels::RmsNorm(const at::Tensor& x, const at::Tensor& residual,
                                    const at::Tensor& weight, const NormOptions& options) const {
  if (residual.defined()) x.add_(residual);
  return Normed(x, weight, options);
}

std::array<at::Tensor, 3> LibTorchKernels::RmsNormBackward(const at::Tensor& gradient,
                                                           const at::Tensor& x,
                                                           const at::Tensor& residual,
                                                           const at::Tensor& weight,
                                                           const NormOptions& options) const {
  const std::vector<at::Tensor> leaves = {x.detach().requires_grad_(),
                                          weight.detach().requires_grad_()};
  const at::Tensor result = Normed(leaves[0], leaves[1], options);
  const std::vector<at::Tensor> found = torch::autograd::grad({result}, leaves, {gradient});
  return {residual.defined() ? found[0].add_(residual) : found[0], found[1], result.detach()};
}

void LibTorchKernels::Rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                             int direction) const {
  const std::vector<at::Tensor> halves = x.unflatten(1, {-1, 2, cos.size(1)}).unbind(2);
  const auto turned = [&](int half, int sign) {
    return (halves[half] * cos.unsqueeze(1)).addcmul_(halves[1 - half], sin.unsqueeze(1), sign);
  };
  const at::Tensor first = turned(0, -direction);
  halves[1].copy_(turned(1, direction));
  halves[0].copy_(first);
}

at::Tensor LibTorchKernels::SwiGlu(const at::Tensor& joined) const {
  const std::vector<at::Tensor> halves = joined.chunk(2, 1);
  return at::silu(halves[0]).mul_(halves[1]);
}

at::Tensor LibTorchKernels::SwiGluBackward(const at::Tensor& gradient,
                                           const at::Tensor& joined) const {
  std::vector<at::Tensor> halves = joined.chunk(2, 1);
  const at::Tensor activated = at::silu(halves[0]);
  const at::Tensor through = gradient * halves[1];
  at::silu_backward_out(halves[0], through, halves[0]);
  gradient.mul_(activated);
  activated.mul_(halves[1]);
  halves[1].copy_(gradient);
  return activated;
}

at::Tensor LibTorchKernels::CrossEntropy(const at::Tensor& logits, const at::Tensor& targets,
                                         std::optional<double> factor) const {
  std::vector<at::Tensor> target_logs;
  for (int64_t begin = 0; begin < logits.size(0); begin += kSoftmaxChunk) {
    const at::Tensor some = logits.slice(0, begin, begin + kSoftmaxChunk);
    const at::Tensor places = targets.slice(0, begin, begin + kSoftmaxChunk).unsqueeze(1);
    const at::Tensor logs = at::log_softmax(some, 1, at::kFloat);
    const at::Tensor& wanted = target_logs.emplace_back(logs.gather(1, places));
    if (factor) some.copy_(logs.exp_().scatter_(1, places, wanted.expm1()).mul_(*factor));
  }
  return at::cat(target_logs).squeeze(1).neg();
}

at::Tensor LibTorchKernels::BlockSquares(const at::Tensor& values) const {
  return at::linalg_vector_norm(values.view({-1, kBlock}), 2, 1).square_();
}

void LibTorchKernels::AdamW(std::span<const UpdateSlice> slices, const UpdateRates& rates) const {
  std::array<std::vector<UpdateSlice>, 2> by_decay;
  for (const UpdateSlice& slice : slices) {
    slice.quantized() ? UpdateQuantized(slice, rates) : by_decay[slice.decays].push_back(slice);
  }
  for (const std::vector<UpdateSlice>& alike : by_decay) UpdateTogether(alike, rates);
  for (const UpdateSlice& slice : slices) {
    if (slice.cast.defined()) slice.cast.copy_(slice.weights);
  }
}

void LibTorchKernels::UpdateQuantized(const UpdateSlice& slice, const UpdateRates& rates) const {
  // In runs, so that the decoded moments fit in a CPU's cache or a corner of a GPU.
  const int64_t run = device().is_cpu() ? 1 << 15 : 1 << 23;
  for (int64_t begin = 0; begin < slice.weights.numel(); begin += run) {
    const auto values = [&](const at::Tensor& all) { return all.slice(0, begin, begin + run); };
    const auto scales = [&](int moment) {
      return slice.scales[moment].slice(0, begin / kBlock, (begin + run) / kBlock);
    };
    UpdateSlice decoded;
    decoded.weights = values(slice.weights);
    decoded.gradient = values(slice.gradient);
    decoded.decays = slice.decays;
    for (const int moment : {0, 1}) {
      decoded.moments[moment] =
          quantizer(moment).Decode(values(slice.moments[moment]), scales(moment));
    }
    // The weights move by the unrounded moments.
    UpdateTogether({decoded}, rates);
    for (const int moment : {0, 1}) {
      quantizer(moment).Encode(decoded.moments[moment], values(slice.moments[moment]),
                               scales(moment));
    }
  }
}

at::Tensor LibTorchKernels::Dequantize(const at::Tensor& groups, at::ScalarType type) const {
  const at::Tensor out = at::empty({groups.size(0), nf4::kGroupBlocks, nf4::kBlockValues},
                                   groups.options().dtype(type));
  const int64_t run = DequantizedRun(device().is_cpu());
  for (int64_t begin = 0; begin < groups.size(0); begin += run) {
    const at::Tensor some = groups.slice(0, begin, begin + run);
    const at::Tensor pairs = some.slice(1, 0, nf4::kCodeBytes);
    const at::Tensor codes = at::stack({pairs.bitwise_right_shift(4), pairs.bitwise_and(15)}, 2);
    const at::Tensor levels = nf4_levels().index_select(0, codes.flatten().to(at::kInt));
    const at::Tensor ours = out.slice(0, begin, begin + run);
    ours.copy_(levels.view_as(ours).mul_(Nf4Scales(some).unsqueeze(2)));
  }
  return out.flatten();
}

}  // namespace ballast
