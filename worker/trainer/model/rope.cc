#include "worker/trainer/model/rope.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>

#include "worker/trainer/model/settings.h"

namespace ballast {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Every kind divides some frequencies by `factor` and leaves others alone.
struct Stretch {
  double factor = 1;
  // How much of pair i's stretched frequency is used, from 0 to 1.
  std::function<double(double pair, double frequency)> share = [](double, double) { return 1; };
  double amplitude = 1;
};

Stretch Llama3(const Settings& rope, double context) {
  const double low = rope.Positive("low_freq_factor");
  const double high = rope.Positive("high_freq_factor");
  if (high <= low) rope.Refuse("high_freq_factor", "it must be above low_freq_factor.");
  return {.factor = rope.Positive("factor"), .share = [=](double, double frequency) {
            const double turns = context * frequency / kTurn;
            return std::clamp((high - turns) / (high - low), 0.0, 1.0);
          }};
}

Stretch Yarn(const Settings& rope, double context, double theta, double head_size,
             double max_positions) {
  const double factor = rope.Positive("factor", max_positions / context);
  const auto pair_that_turns = [&](double turns) {
    return head_size * std::log(context / (turns * kTurn)) / (2 * std::log(theta));
  };
  // As in transformers, 0 means unset for these.
  const auto or_else = [&](const char* key, double fallback) {
    return rope.Raw(key) == 0 ? fallback : rope.Positive(key, fallback);
  };
  double first = pair_that_turns(or_else("beta_fast", 32));
  double last = pair_that_turns(or_else("beta_slow", 1));
  if (rope.Flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, head_size - 1);
  if (first == last) last += 0.001;

  const auto growth = [&](double weight) {
    return factor > 1 ? 1 + (0.1 * weight * std::log(factor)) : 1;
  };
  const double above = or_else("mscale", 0);
  const double below = or_else("mscale_all_dim", 0);
  const double implied = above > 0 && below > 0 ? growth(above) / growth(below) : growth(1);
  return {.factor = factor,
          .share = [=](double pair,
                       double) { return std::clamp((pair - first) / (last - first), 0.0, 1.0); },
          .amplitude = rope.Positive("attention_factor", implied)};
}

}  // namespace

Rope ReadRope(const Settings& config, int64_t head_size, int64_t max_positions) {
  // transformers 4 writes rope_theta and rope_scaling; 5 writes rope_parameters.
  const Settings rope =
      config.Child(config.IsOn("rope_scaling") ? "rope_scaling" : "rope_parameters");
  for (const Settings* place : {&config, &rope}) {
    if (place->Positive("partial_rotary_factor", 1) != 1) {
      place->Refuse("partial_rotary_factor", "only 1 is supported.");
    }
  }
  for (const char* layer_type : {"full_attention", "sliding_attention"}) {
    if (rope.Has(layer_type)) rope.Refuse(layer_type, "all layers must share their RoPE settings.");
  }
  const double theta = rope.Positive("rope_theta", config.Positive("rope_theta", 10000));
  const auto positions = static_cast<double>(max_positions);
  const auto size = static_cast<double>(head_size);
  constexpr char kContext[] = "original_max_position_embeddings";
  const double context = config.Positive(kContext, rope.Positive(kContext, positions));

  const std::string kind_key = rope.Has("rope_type") ? "rope_type" : "type";
  const std::string kind = rope.Text(kind_key, "default");
  Stretch stretch;
  if (kind == "linear") {
    stretch.factor = rope.Positive("factor");
  } else if (kind == "llama3") {
    stretch = Llama3(rope, context);
  } else if (kind == "yarn") {
    stretch = Yarn(rope, context, theta, size, positions);
  } else if (kind != "default") {
    rope.Refuse(kind_key, "the supported kinds are default, linear, llama3 and yarn.");
  }

  Rope result{.frequencies = {}, .amplitude = stretch.amplitude};
  for (int64_t i = 0; i < head_size / 2; ++i) {
    const auto pair = static_cast<double>(i);
    const double plain = std::pow(theta, -2 * pair / size);
    result.frequencies.push_back(
        static_cast<float>(std::lerp(plain, plain / stretch.factor, stretch.share(pair, plain))));
  }
  return result;
}

}  // namespace ballast
