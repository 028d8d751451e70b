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

constexpr char kContext[] = "original_max_position_embeddings";

double ContextOf(const Settings& rope, const RopeBasis& basis) {
  return basis.context.value_or(rope.Positive(kContext, static_cast<double>(basis.max_positions)));
}

// `change` is given each pair's number and its plain frequency.
std::vector<float> Frequencies(const Settings& rope, const RopeBasis& basis,
                               const std::function<double(int64_t, double)>& change) {
  const double theta = rope.Positive("rope_theta", basis.theta);
  std::vector<float> frequencies;
  for (int64_t pair = 0; pair < basis.size / 2; ++pair) {
    const double exponent = -2 * static_cast<double>(pair) / static_cast<double>(basis.size);
    frequencies.push_back(static_cast<float>(change(pair, std::pow(theta, exponent))));
  }
  return frequencies;
}

}  // namespace

Settings RopeSettingsIn(const Settings& config) {
  return config.Child(config.IsOn("rope_scaling") ? "rope_scaling" : "rope_parameters");
}

const char* RopeKindKey(const Settings& rope) {
  return rope.Has("rope_type") ? "rope_type" : "type";
}

void RefusePartialRope(const Settings& settings) {
  if (settings.Positive("partial_rotary_factor", 1) != 1) {
    settings.Refuse("partial_rotary_factor", "only 1 is supported.");
  }
}

Rope ReadRope(const Settings& config, int64_t head_size, int64_t max_positions) {
  const Settings rope = RopeSettingsIn(config);
  RefusePartialRope(config);
  RefusePartialRope(rope);
  for (const char* layer_type : {"full_attention", "sliding_attention"}) {
    if (rope.Has(layer_type)) rope.Refuse(layer_type, "all layers must share their RoPE settings.");
  }
  RopeBasis basis{.size = head_size,
                  .max_positions = max_positions,
                  .theta = config.Positive("rope_theta", 10000)};
  if (config.Has(kContext)) basis.context = config.Positive(kContext);
  return ScaledRope(rope, basis);
}

Rope ScaledRope(const Settings& rope, const RopeBasis& basis) {
  const std::string kind = rope.Text(RopeKindKey(rope), "default");
  Stretch stretch;
  if (kind == "linear") {
    stretch.factor = rope.Positive("factor");
  } else if (kind == "llama3") {
    stretch = Llama3(rope, ContextOf(rope, basis));
  } else if (kind == "yarn") {
    stretch = Yarn(rope, ContextOf(rope, basis), rope.Positive("rope_theta", basis.theta),
                   static_cast<double>(basis.size), static_cast<double>(basis.max_positions));
  } else if (kind != "default") {
    rope.Refuse(RopeKindKey(rope), "the supported kinds are default, linear, llama3 and yarn.");
  }
  const auto stretched = [&](int64_t pair, double plain) {
    return std::lerp(plain, plain / stretch.factor,
                     stretch.share(static_cast<double>(pair), plain));
  };
  return {.frequencies = Frequencies(rope, basis, stretched), .amplitude = stretch.amplitude};
}

Rope LongRope(const Settings& rope, const RopeBasis& basis) {
  const auto divided_by = [&](const char* key) {
    const nlohmann::json& factors = rope.Raw(key);
    const bool valid = factors.is_array() && std::ssize(factors) == basis.size / 2 &&
                       std::ranges::all_of(factors, [](const nlohmann::json& each) {
                         return each.is_number() && each > 0;
                       });
    if (!valid) rope.Refuse(key, absl::StrCat("it must list ", basis.size / 2, " factors."));
    return Frequencies(rope, basis, [&](int64_t pair, double plain) {
      return valid ? plain / factors[pair].get<double>() : plain;
    });
  };
  const double context = ContextOf(rope, basis);
  const double factor = rope.Positive("factor", static_cast<double>(basis.max_positions) / context);
  const double implied = factor > 1 ? std::sqrt(1 + (std::log(factor) / std::log(context))) : 1;
  return {.frequencies = divided_by("short_factor"),
          .amplitude = rope.Positive("attention_factor", implied),
          .long_frequencies = divided_by("long_factor"),
          .short_context = static_cast<int64_t>(std::min(context, 0x1p62))};
}

}  // namespace ballast
