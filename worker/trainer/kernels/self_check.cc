#include "worker/trainer/kernels/self_check.h"

#include "absl/strings/str_cat.h"
#include "worker/trainer/kernels/choices.h"
#include "worker/trainer/kernels/kernels.h"
#include "worker/trainer/kernels/nf4_quantizer.h"

namespace ballast {
namespace {

// Neither is a whole number of blocks or warps, and a row is longer than a block.
constexpr int64_t kTokens = 19;
constexpr int64_t kWidth = 600;

// The same inputs every time, and no use of the generators that training draws on.
class Trial {
 public:
  Trial(const Kernels& kernels, at::ScalarType type) : kernels_(kernels), type_(type) {
    const at::Tensor x = Random({kTokens, kWidth});
    const at::Tensor weight = Random({kWidth});
    Keep("RMSNorm", {kernels.RmsNorm(x, Random(x.sizes()), weight, {.epsilon = 1e-6}), x});
    Keep("RMSNorm's gradient", kernels.RmsNormBackward(Random(x.sizes()), x, Random(x.sizes()),
                                                       weight, {.epsilon = 1e-6}));
    const at::Tensor angles = Random({kTokens, 100}, at::kFloat);
    kernels.Rotate(x.narrow(1, 0, 400), angles.cos(), angles.sin(), 1);
    Keep("RoPE", {x});
    const at::Tensor joined = Random({kTokens, 2 * kWidth});
    Keep("SwiGLU", {kernels.SwiGlu(joined)});
    Keep("SwiGLU's gradient", {kernels.SwiGluBackward(Random(x.sizes()), joined), joined});
    const at::Tensor logits = Random(x.sizes());
    const at::Tensor targets = (at::arange(kTokens) * 31).to(kernels.device());
    Keep("cross-entropy", {kernels.CrossEntropy(logits, targets, 100), logits});
    Keep("the gradients' norm", {kernels.BlockSquares(Random({3 * kBlock}, at::kFloat))});
    Update(/*quantized=*/false);
    Update(/*quantized=*/true);
    const at::Tensor groups = Nf4Groups(QuantizeNf4(at::randn({kTokens * kWidth}, generator_)));
    Keep("a 4-bit weight", {kernels.Dequantize(groups.to(kernels.device()), type)});
  }

  // Empty if there is none.
  std::string_view FirstApartFrom(const Trial& other) const {
    // A few roundings of a typical value.
    const double tolerance = type_ == at::kFloat ? 1e-4 : (type_ == at::kHalf ? 1e-2 : 8e-2);
    for (size_t i = 0; const auto& [name, values] : results_) {
      const at::Tensor& wanted = other.results_[i++].second;
      const auto typical = wanted.square().mean().sqrt().item<double>();
      if (!values.allclose(wanted, tolerance, tolerance * typical)) return name;
    }
    return "";
  }

 private:
  at::Tensor Random(at::IntArrayRef shape, std::optional<at::ScalarType> type = {}) {
    return at::randn(shape, generator_).to(type.value_or(type_)).to(kernels_.device());
  }

  void Keep(std::string_view name, at::TensorList tensors) {
    for (const at::Tensor& each : tensors) results_.emplace_back(name, each.cpu().to(at::kDouble));
  }

  void Update(bool quantized) {
    UpdateSlice slice;
    slice.weights = Random({3 * kBlock}, at::kFloat);
    slice.gradient = Random({3 * kBlock}, at::kFloat);
    slice.cast = Random({3 * kBlock});
    slice.decays = true;
    for (const int i : {0, 1}) {
      slice.moments[i] = Random({3 * kBlock}, at::kFloat).abs();
      if (!quantized) continue;
      const at::Tensor codes = at::empty_like(slice.weights, at::kByte);
      slice.scales[i] = at::empty({3}, slice.weights.options());
      kernels_.quantizer(i).Encode(std::exchange(slice.moments[i], codes), codes, slice.scales[i]);
    }
    // The second step moves the weights by what the first has stored.
    for (const int step : {1, 2}) {
      kernels_.AdamW({&slice, 1}, {.step = step,
                                   .learning_rate = quantized && step == 2 ? 1e-3 : 0.5,
                                   .betas = {0.8, 0.9},
                                   .epsilon = 1e-3,
                                   .weight_decay = 0.5});
    }
    Keep(quantized ? "8-bit AdamW" : "AdamW", {slice.weights, slice.cast});
  }

  const Kernels& kernels_;
  at::ScalarType type_;
  at::Generator generator_ = at::detail::createCPUGenerator(1);
  std::vector<std::pair<std::string_view, at::Tensor>> results_;
};

}  // namespace

std::string CheckFusedKernels(at::Device device, at::ScalarType type) {
  const Trial plain(*ChooseKernels("libtorch", device), type);
  try {
    const std::string_view name =
        Trial(*ChooseKernels("fused", device), type).FirstApartFrom(plain);
    return name.empty() ? "" : absl::StrCat(name, " differs from LibTorch's");
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    return error.msg().substr(0, error.msg().find('\n'));
  }
}

}  // namespace ballast
