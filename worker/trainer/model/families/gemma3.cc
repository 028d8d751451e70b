// Gemma 3's text model norms both ends of each branch, by one plus the weight. Most of its layers
// see only a window, and have a RoPE of their own.
#include <cmath>

#include "worker/trainer/model/families/decoder.h"

namespace ballast {
namespace {

// transformers 4 writes rope_theta, rope_scaling and rope_local_base_freq; 5 one entry for each.
Rope ReadGemmaRope(const Settings& json, bool sliding, int64_t head_size, int64_t max_positions) {
  const Settings own =
      json.Child("rope_parameters").Child(sliding ? "sliding_attention" : "full_attention");
  const bool scaled = !sliding && json.IsOn("rope_scaling");
  const Settings rope = scaled ? json.Child("rope_scaling") : own;
  if (scaled && !rope.Has("rope_type")) rope.Refuse("rope_type", "it must name the kind.");
  RefusePartialRope(json);
  RefusePartialRope(rope);
  const double theta =
      sliding ? json.Positive("rope_local_base_freq", 1e4) : json.Positive("rope_theta", 1e6);
  return ScaledRope(rope, {.size = head_size,
                           .max_positions = max_positions,
                           .theta = own.Positive("rope_theta", theta)});
}

void Describe(const Settings& json, Model& model) {
  for (const char* key :
       {"final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"}) {
    if (json.IsOn(key)) json.Refuse(key, "that is not supported.");
  }
  Decoder d(json,
            {.key_value_heads = 4,
             .head_size = 256,
             .max_positions = 131072,
             .padding_id = 0,
             .tied = true},
            model.config);
  d.norm.offset = 1;
  const bool bias = json.Flag("attention_bias", false);
  const Activation activation = ReadActivation(json, "hidden_activation", "gelu_pytorch_tanh");
  const double scale = 1 / std::sqrt(json.Positive("query_pre_attn_scalar", 256));
  const int64_t period = json.Integer("sliding_window_pattern", 1, kMaxLayers, 6);
  const std::vector<int64_t> windows = ReadLayerWindows(
      json, d.layers, ReadWindow(json, 4096), [&](int layer) { return (layer + 1) % period != 0; });
  const Rope global = ReadGemmaRope(json, false, d.heads.size, model.config.max_positions);
  const Rope local = ReadGemmaRope(json, true, d.heads.size, model.config.max_positions);

  const auto body = [&](UnitBuilder& block, int layer, Value x) {
    op::Attention attention = d.Attention(windows[layer]);
    attention.scale = scale;
    Value h = block.RmsNorm("input_layernorm", x, d.norm);
    h = d.NormEachHead(block, d.QueriesKeysValues(block, h, bias));
    h = block.Attention(block.Rotate(h, d.heads, windows[layer] > 0 ? local : global), attention);
    h = block.Linear({{"self_attn.o_proj", d.hidden}}, h, {.bias = bias});
    x = block.Add(block.RmsNorm("post_attention_layernorm", h, d.norm), x);

    h = block.RmsNorm("pre_feedforward_layernorm", x, d.norm);
    h = d.GatedMlp(block, h, activation, /*bias=*/false);
    return block.Add(block.RmsNorm("post_feedforward_layernorm", h, d.norm), x);
  };
  d.AddUnits(model, body, /*embedding_scale=*/std::sqrt(d.hidden));
}

}  // namespace

Family Gemma3() { return {.model_type = "gemma3_text", .describe = Describe}; }

}  // namespace ballast
