#include <cmath>

#include "tests/kernels/checks.h"
#include "worker/trainer/kernels/choices.h"
#include "worker/trainer/kernels/code_book.h"
#include "worker/trainer/kernels/nf4_quantizer.h"

namespace ballast {
namespace {

using torch::autograd::grad;

// Below one vector, with a remainder, and whole vectors.
constexpr std::array<int64_t, 3> kWidths = {6, 334, 1024};
constexpr int64_t kTokens = 37;

void MultipliesInEveryForm(const Subject& s) {
  // The last two pass a task's rows, its columns and a block's depth.
  for (const auto [rows, columns, depth] : std::vector<std::array<int64_t, 3>>{
           {1, 1, 1}, {5, 1, 3}, {1, 70, 17}, {33, 49, 64}, {1031, 20, 9}, {41, 547, 530}}) {
    for (int form = 0; form < 32; ++form) {
      const auto bit = [&](int which) { return (form >> which) % 2 == 1; };
      // Within a wider matrix, whose other columns must be left alone.
      const auto place = [&](const at::Tensor& x, bool transposed, at::ScalarType type) {
        const at::Tensor stored = transposed ? x.t() : x;
        const at::Tensor wide = s.Put(at::constant_pad_nd(stored, {8, 8}, 7).contiguous(), type);
        const at::Tensor inner = wide.slice(1, 8, -8);
        return std::pair(wide, transposed ? inner.t() : inner);
      };
      const at::Tensor a = s.Random({rows, depth});
      const at::Tensor b = s.Random({depth, columns});
      const at::Tensor before = (s.Random({rows, columns}).abs() + 8).round();
      const bool adds = bit(4);
      const auto [wide, out] =
          place(adds ? before : before * NAN, bit(2), bit(3) ? at::kFloat : s.type);
      s.kernels.Multiply(out, place(a, bit(0), s.type).second, place(b, bit(1), s.type).second,
                         {.adds = adds, .factor = adds ? 0.5 : 1});
      // Only the result is rounded, so one in fp32 is as good as from fp32 factors.
      Subject{s.kernels, out.scalar_type()}.ExpectNear(
          out, adds ? before.addmm(a, b, 1, 0.5) : a.mm(b), "a matmul");
      Expect(at::cat({wide.slice(1, 0, 8), wide.slice(1, -8)}).eq(7).all().item<bool>(),
             "a matmul wrote outside its columns");
    }
  }
  const at::Tensor a = s.Random({24, 40});
  const at::Tensor out = s.Put(at::zeros({24, 24}), at::kFloat);
  s.kernels.Multiply(out, s.Put(a), s.Put(a).t(), {});
  Subject{s.kernels, at::kFloat}.ExpectNear(out, a.mm(a.t()), "a matmul into a whole buffer");
}

void NormsWithAndWithoutTheResidual(const Subject& s) {
  for (const int64_t width : kWidths) {
    for (const bool has_residual : {false, true}) {
      const NormOptions options{.epsilon = 0.1, .offset = has_residual ? 0.0 : 1.0};
      const auto other = [&] { return s.Random({kTokens, width}, has_residual ? 1 : 0); };
      const auto given = [&](const at::Tensor& x) {
        return has_residual ? s.Put(x) : at::Tensor();
      };
      const at::Tensor branch = s.Random({kTokens, width});
      const at::Tensor residual = other();
      const at::Tensor weight = s.Random({width});
      const at::Tensor sum =
          (branch + residual).to(s.type).to(at::kDouble).detach().requires_grad_();
      const at::Tensor wanted =
          sum * (sum.square().mean(1, true) + 0.1).rsqrt() * (weight + options.offset);
      const at::Tensor x = s.Put(branch);
      s.ExpectNear(s.kernels.RmsNorm(x, given(residual), s.Put(weight), options), wanted,
                   "the norm");
      s.ExpectNear(x, sum, "the stream");

      const at::Tensor gradient = s.Random({kTokens, width});
      const at::Tensor stream = other();
      const auto of = grad({wanted}, {sum, weight}, {gradient});
      const auto [of_x, of_weight, again] =
          s.kernels.RmsNormBackward(s.Put(gradient), x, given(stream), s.Put(weight), options);
      s.ExpectNear(of_x, of[0] + stream, "the input's gradient");
      s.ExpectNear(of_weight, of[1], "the weight's gradient");
      s.ExpectNear(again, wanted, "the norm from the backward pass");
    }
  }
}

void RotatesOnlyItsColumns(const Subject& s) {
  for (const int64_t pairs : {3, 32, 100}) {
    const at::Tensor x = s.Random({kTokens, 8 * pairs});
    const at::Tensor angles = at::rand({kTokens, 1, pairs}, at::kDouble) * 7;
    const auto halves = x.narrow(1, 0, 6 * pairs).unflatten(1, {3, -1}).chunk(2, 2);
    const at::Tensor turned = at::cat({(halves[0] * angles.cos()) - (halves[1] * angles.sin()),
                                       (halves[1] * angles.cos()) + (halves[0] * angles.sin())},
                                      2);
    const at::Tensor wanted = at::cat({turned.flatten(1), x.slice(1, 6 * pairs)}, 1);
    const auto rotated = [&](const at::Tensor& input, int direction) {
      at::Tensor all = s.Put(input);
      s.kernels.Rotate(all.narrow(1, 0, 6 * pairs), s.Put(angles.cos().squeeze(1), at::kFloat),
                       s.Put(angles.sin().squeeze(1), at::kFloat), direction);
      return all;
    };
    s.ExpectNear(rotated(x, 1), wanted, "the result");
    const at::Tensor gradient = s.Random(x.sizes());
    s.ExpectNear(rotated(gradient, -1), grad({wanted}, {x}, {gradient}).front(), "the gradient");
  }
}

void GatesOverTheWholeRange(const Subject& s) {
  for (const int64_t width : kWidths) {
    for (const double deviation : {1, 40}) {
      const at::Tensor x = s.Random({kTokens, 2 * width}, deviation);
      const auto halves = x.chunk(2, 1);
      const at::Tensor wanted = halves[0] * halves[0].sigmoid() * halves[1];
      const at::Tensor joined = s.Put(x);
      s.ExpectNear(s.kernels.SwiGlu(joined), wanted, "the result");
      const at::Tensor gradient = s.Random({kTokens, width});
      s.ExpectNear(s.kernels.SwiGluBackward(s.Put(gradient), joined), wanted, "the result again");
      s.ExpectNear(joined, grad({wanted}, {x}, {gradient}).front(), "the gradient");
    }
  }
}

void FindsLossesAndScaledGradients(const Subject& s) {
  for (const int64_t width : {6, 334, 50257}) {
    for (const double deviation : {1, 50}) {
      const int64_t tokens = width == 6 ? kSoftmaxChunk + kTokens : kTokens;
      const at::Tensor x = s.Random({tokens, width}, deviation);
      const at::Tensor targets = at::randint(width, {tokens}, at::kLong);
      const at::Tensor wanted = at::cross_entropy_loss(x, targets, {}, at::Reduction::None);
      const at::Tensor logits = s.Put(x);
      for (const std::optional<double> factor : {std::optional<double>(), std::optional(1e3)}) {
        Expect(logits.equal(s.Put(x)), "the logits changed without a factor");
        Subject{s.kernels, at::kFloat}.ExpectNear(
            s.kernels.CrossEntropy(logits, s.Put(targets, at::kLong), factor), wanted, "the loss");
      }
      s.ExpectNear(logits, grad({wanted.sum() * 1e3}, {x}).front(), "the gradient");
    }
  }
}

// The loss scaler sees an overflow only if nothing on the way hides it.
void PassesOnWhatIsNotFinite(const Subject& s) {
  const Kernels& k = s.kernels;
  const auto spoiled = [](const at::Tensor& x) { return !x.isfinite().all().item<bool>(); };
  const auto ones = [&](int64_t width) { return s.Put(at::ones({3, width})); };
  for (const double bad : {INFINITY, NAN}) {
    for (const int64_t place : {0, 100, 129}) {
      const auto with_bad = [&] {
        at::Tensor x = ones(130);
        x[1][place].fill_(bad);
        return x;
      };
      const at::Tensor weight = ones(130)[0];
      Expect(spoiled(k.Matmul(with_bad(), ones(130).t())), "a matmul hid it");
      Expect(spoiled(k.RmsNorm(with_bad(), {}, weight, {.epsilon = 1e-6})), "the norm hid it");
      const auto [of_x, of_weight, again] =
          k.RmsNormBackward(with_bad(), ones(130), {}, weight, {.epsilon = 1e-6});
      Expect(spoiled(of_x) && spoiled(of_weight), "the norm's backward pass hid it");
      Expect(spoiled(k.SwiGlu(with_bad())), "the gate hid it");
      const at::Tensor joined = ones(260);
      k.SwiGluBackward(with_bad(), joined);
      Expect(spoiled(joined), "the gate's backward pass hid it");
      Expect(spoiled(k.CrossEntropy(with_bad(), s.Put(at::ones({3}), at::kLong), {})),
             "the loss hid it");
    }
  }
  const at::Tensor large = ones(130) * 300;
  Expect(spoiled(k.Matmul(large, large.t())) == (s.type == at::kHalf), "a matmul's range");
  Expect(spoiled(k.SwiGlu(large)) == (s.type == at::kHalf), "the gate's range");
}

void SumsSquaresByBlock(const Subject& s) {
  const at::Tensor x = s.Random({300, 256});
  const at::Tensor values = s.Put(x, at::kFloat);
  Subject{s.kernels, at::kFloat}.ExpectNear(s.kernels.BlockSquares(values.flatten()),
                                            x.square().sum(1), "the sums");
  values[7][255].fill_(NAN);
  values[299][0].fill_(-INFINITY);
  const at::Tensor bad = s.kernels.BlockSquares(values.flatten()).isfinite().logical_not().cpu();
  Expect(bad.nonzero().flatten().equal(at::tensor({7, 299}, at::kLong)), "the bad blocks");
}

void ExpectAdamW(const Subject& s, bool quantized, bool decays) {
  constexpr int64_t kBlocks = 200;
  const Subject exact{s.kernels, at::kFloat};
  const auto zeros = [&](int64_t count) { return exact.Put(at::zeros({count})); };
  UpdateSlice slice;
  slice.weights = exact.Put(exact.Random({kBlocks * 256}));
  slice.cast = s.Put(slice.weights * 0);
  slice.decays = decays;
  for (const int i : {0, 1}) {
    slice.moments[i] = zeros(kBlocks * 256);
    if (!quantized) continue;
    slice.moments[i] = slice.moments[i].add(s.kernels.quantizer(i).zero_code()).to(at::kByte);
    slice.scales[i] = zeros(kBlocks);
  }
  const auto wide = [](const at::Tensor& x) { return x.cpu().to(at::kDouble); };
  const auto moment = [&](int i) {
    return wide(quantized ? s.kernels.quantizer(i).Decode(slice.moments[i], slice.scales[i])
                          : slice.moments[i]);
  };
  for (int step = 1; step <= 3; ++step) {
    // Of many sizes, and in the first block none at all.
    const at::Tensor g =
        (at::randn({kBlocks * 256}) * at::randn({kBlocks * 256}).exp()).to(at::kDouble);
    g.narrow(0, 0, 256).zero_();
    const std::array wanted = {(0.8 * moment(0)) + (0.2 * g), (0.95 * moment(1)) + (0.05 * g * g)};
    const at::Tensor move = wanted[0] / (1 - std::pow(0.8, step)) /
                            ((wanted[1] / (1 - std::pow(0.95, step))).sqrt() + 1e-3);
    const at::Tensor weights =
        (wide(slice.weights) * (decays ? 1 - (0.1 * 0.3) : 1)) - (0.1 * move);
    slice.gradient = exact.Put(g * 1024);
    s.kernels.AdamW({&slice, 1}, {.step = step,
                                  .learning_rate = 0.1,
                                  .gradient_factor = 1.0 / 1024,
                                  .betas = {0.8, 0.95},
                                  .epsilon = 1e-3,
                                  .weight_decay = 0.3});
    exact.ExpectNear(slice.weights, weights, "the weights");
    Expect(slice.cast.equal(slice.weights.to(s.type)), "the cast is not the weights, rounded");
    for (const int i : {0, 1}) {
      if (!quantized) {
        exact.ExpectNear(slice.moments[i], wanted[i], "a moment");
        continue;
      }
      const at::Tensor codes = at::empty_like(slice.moments[i]);
      const at::Tensor scales = at::empty_like(slice.scales[i]);
      s.kernels.quantizer(i).Encode(exact.Put(wanted[i]), codes, scales);
      exact.ExpectNear(slice.scales[i], wide(scales), "the scales");
      // A value on a border may round either way.
      const at::Tensor apart = (wide(slice.moments[i]) - wide(codes)).abs();
      Expect(apart.max().item<double>() <= 1 && apart.mean().item<double>() < 1e-3, "the codes");
    }
  }
}

void DequantizesExactly(const Subject& s) {
  // Two groups, and a part of a block.
  constexpr int64_t kBlocks = 300;
  constexpr int64_t kValues = (kBlocks * 64) - 10;
  const at::Tensor codes = at::randint(16, {kValues}, at::kLong);
  const at::Tensor scale_codes = at::randint(256, {kBlocks}, at::kLong);
  const Nf4Parts twice{
      .codes = ((codes.slice(0, 0, kValues, 2) * 16) + codes.slice(0, 1, kValues, 2)).to(at::kByte),
      .scales = scale_codes.to(at::kByte),
      .nested_scales = at::rand({2}),
      .offset = 1.1F};
  const at::Tensor scales = (at::tensor(Nf4ScaleBook()).index({scale_codes}) *
                             twice.nested_scales.repeat_interleave(256).slice(0, 0, kBlocks)) +
                            twice.offset;
  const at::Tensor wanted =
      at::tensor(Nf4Levels()).index({codes}) * scales.repeat_interleave(64).slice(0, 0, kValues);
  for (const Nf4Parts& parts :
       {twice, {.codes = twice.codes, .scales = scales, .nested_scales = {}}}) {
    const at::Tensor groups = Nf4Groups(parts).to(s.kernels.device());
    const at::Tensor found = s.kernels.Dequantize(groups, s.type).cpu();
    Expect(found.slice(0, 0, kValues).equal(wanted.to(s.type)), "the values");
  }
}

void RepeatsItself(const Subject& s) {
  const at::Tensor x = s.Put(s.Random({300, 700}));
  const auto results = [&] {
    const auto [of_x, of_weight, again] =
        s.kernels.RmsNormBackward(x.flip(0), x, {}, x[0], {.epsilon = 1e-6});
    return std::array{of_x, of_weight, again, s.kernels.Matmul(x.t(), x), s.kernels.SwiGlu(x)};
  };
  const auto first = results();
  Expect(std::ranges::equal(first, results(), at::equal), "a second run differs");
  at::set_num_threads(3);
  const auto shared = results();
  at::set_num_threads(1);
  for (size_t i = 0; i < first.size(); ++i) {
    s.ExpectNear(shared[i], first[i].cpu().to(at::kDouble), "a result on three threads");
  }
}

}  // namespace

std::vector<Check> KernelChecks() {
  return {
      {"matmuls in every form", MultipliesInEveryForm},
      {"RMSNorm and the residual", NormsWithAndWithoutTheResidual},
      {"RoPE", RotatesOnlyItsColumns},
      {"SwiGLU", GatesOverTheWholeRange},
      {"cross-entropy", FindsLossesAndScaledGradients},
      {"infinity and NaN are passed on", PassesOnWhatIsNotFinite},
      {"the norm and the finite check", SumsSquaresByBlock},
      {"AdamW", [](auto& s) { ExpectAdamW(s, false, true), ExpectAdamW(s, false, false); }},
      {"8-bit AdamW", [](auto& s) { ExpectAdamW(s, true, true); }},
      {"4-bit weights", DequantizesExactly},
      {"results repeat, and threads agree", RepeatsItself},
  };
}

}  // namespace ballast
