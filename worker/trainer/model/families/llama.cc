#include "worker/trainer/model/families/llama.h"

namespace ballast {
namespace {

void Describe(const Settings& json, Model& model) {
  const bool bias = json.Flag("attention_bias", false);
  DescribeLlama(json, {.max_positions = 2048},
                {.qkv_bias = bias, .output_bias = bias, .mlp_bias = json.Flag("mlp_bias", false)},
                model);
}

}  // namespace

void DescribeLlama(const Settings& json, const DecoderDefaults& defaults,
                   const LlamaOptions& options, Model& model) {
  const Decoder d(json, defaults, model.config);
  const Activation activation = ReadActivation(json, "hidden_act", "silu");
  const Rope rope = ReadRope(json, d.heads.size, model.config.max_positions);
  const std::vector<int64_t> windows =
      ReadLayerWindows(json, d.layers, options.window,
                       [&](int layer) { return layer >= options.first_windowed_layer; });

  d.AddUnits(model, [&](UnitBuilder& block, int layer, Value x) {
    Value h = block.RmsNorm("input_layernorm", x, d.norm);
    h = d.QueriesKeysValues(block, h, options.qkv_bias);
    if (options.qk_norm) h = d.NormEachHead(block, h);
    h = block.Attention(block.Rotate(h, d.heads, rope), d.Attention(windows[layer]));
    h = block.Linear({{"self_attn.o_proj", d.hidden}}, h, {.bias = options.output_bias});
    x = block.Add(h, x);

    h = block.RmsNorm("post_attention_layernorm", x, d.norm);
    return block.Add(d.GatedMlp(block, h, activation, options.mlp_bias), x);
  });
}

LlamaOptions WithQwenWindow(const Settings& json, LlamaOptions options) {
  options.window = json.Flag("use_sliding_window", false) ? ReadWindow(json, 4096) : 0;
  options.first_windowed_layer = json.Integer("max_window_layers", 0, kMaxLayers, 28);
  return options;
}

Family Llama() { return {.model_type = "llama", .describe = Describe}; }

}  // namespace ballast
