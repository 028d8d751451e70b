#include "worker/trainer/model/families/decoder.h"

#include <cmath>
#include <map>

namespace ballast {

Decoder::Decoder(const Settings& json, const DecoderDefaults& defaults, ModelConfig& config)
    : layers(static_cast<int>(json.Integer("num_hidden_layers", 1, kMaxLayers))),
      hidden(json.Integer("hidden_size", 1, kMaxWidth)),
      intermediate(json.Integer("intermediate_size", 1, kMaxWidth)),
      heads{.queries = json.Integer("num_attention_heads", 1, kMaxHeads)},
      norm{.epsilon = json.Positive("rms_norm_eps", defaults.norm_epsilon)},
      attention_dropout(json.Share("attention_dropout", 0)) {
  const bool own_default =
      defaults.key_value_heads > 0 && !json.IsExplicitNull("num_key_value_heads");
  heads.key_values = json.Integer("num_key_value_heads", 1, kMaxHeads,
                                  own_default ? defaults.key_value_heads : heads.queries);
  if (heads.queries % heads.key_values != 0) {
    json.Refuse("num_key_value_heads", "it must divide num_attention_heads.");
  }
  heads.size = json.Integer("head_dim", 2, kMaxHeads,
                            defaults.head_size > 0 ? defaults.head_size : hidden / heads.queries);
  if (heads.size == 0 || heads.size % 2 != 0) {
    json.Refuse("head_dim", "it, or else hidden_size / num_attention_heads, must be even.");
  }
  if (json.Has("pad_token_id")) {
    // Some configs hold -1, which PyTorch counts from the end.
    const int64_t id = json.Integer("pad_token_id", -config.vocabulary, config.vocabulary - 1);
    padding_id = (id + config.vocabulary) % config.vocabulary;
  } else if (!json.IsExplicitNull("pad_token_id")) {
    padding_id = defaults.padding_id;
  }
  config.hidden = hidden;
  config.max_positions =
      json.Integer("max_position_embeddings", 1, kMaxTokens, defaults.max_positions);
  config.tied = json.Flag("tie_word_embeddings", defaults.tied);
}

void Decoder::AddUnits(Model& model, Block block, double embedding_scale) const {
  constexpr char kTokens[] = "model.embed_tokens";
  UnitBuilder::AddEmbedding(model, kTokens, [&](UnitBuilder& unit, Value) {
    const Value x =
        unit.Embedding({.module = kTokens, .padding_id = padding_id}, model.config.vocabulary);
    return embedding_scale == 1 ? x : unit.Scale(x, embedding_scale);
  });
  for (int layer = 0; layer < layers; ++layer) {
    UnitBuilder::AddBlock(model, absl::StrCat("model.layers.", layer),
                          [&](UnitBuilder& unit, Value x) { return block(unit, layer, x); });
  }
  UnitBuilder::AddHead(
      model, [&](UnitBuilder& unit, Value x) { return unit.RmsNorm("model.norm", x, norm); });
}

Value Decoder::QueriesKeysValues(UnitBuilder& block, Value x, bool bias) const {
  return block.Linear({{"self_attn.q_proj", heads.query_width()},
                       {"self_attn.k_proj", heads.key_width()},
                       {"self_attn.v_proj", heads.key_width()}},
                      x, {.bias = bias});
}

Value Decoder::NormEachHead(UnitBuilder& block, Value x) const {
  x = block.GroupRmsNorm({"self_attn.q_norm", 0, heads.queries, heads.size, norm}, x);
  return block.GroupRmsNorm(
      {"self_attn.k_norm", heads.query_width(), heads.key_values, heads.size, norm}, x);
}

op::Attention Decoder::Attention(int64_t window) const {
  return {.heads = heads,
          .scale = 1 / std::sqrt(heads.size),
          .window = window,
          .dropout = attention_dropout};
}

Value Decoder::GatedMlp(UnitBuilder& block, Value x, Activation activation, bool bias) const {
  x = block.Linear({{"mlp.gate_proj", intermediate}, {"mlp.up_proj", intermediate}}, x,
                   {.bias = bias});
  return block.Linear({{"mlp.down_proj", hidden}}, block.Gate(x, activation), {.bias = bias});
}

Activation ReadActivation(const Settings& json, const char* key, const char* fallback) {
  static const std::map<std::string, Activation> kNames = {
      {"silu", Activation::kSilu},         {"swish", Activation::kSilu},
      {"gelu", Activation::kGelu},         {"relu", Activation::kRelu},
      {"gelu_new", Activation::kGeluTanh}, {"gelu_pytorch_tanh", Activation::kGeluTanh}};
  const auto found = kNames.find(json.Text(key, fallback));
  if (found != kNames.end()) return found->second;
  json.Refuse(key, "the supported ones are silu, gelu, gelu_new, gelu_pytorch_tanh and relu.");
  return Activation::kSilu;
}

int64_t ReadWindow(const Settings& json, int64_t fallback) {
  if (json.IsExplicitNull("sliding_window")) return 0;
  return json.Integer("sliding_window", 1, kMaxTokens, fallback);
}

std::vector<int64_t> ReadLayerWindows(const Settings& json, int layers, int64_t window,
                                      absl::FunctionRef<bool(int layer)> slides) {
  std::vector<int64_t> windows(layers, 0);
  const std::vector<std::string> types = json.Texts("layer_types");
  if (!types.empty() && std::ssize(types) != layers) {
    json.Refuse("layer_types", "it must have one entry for each layer.");
    return windows;
  }
  for (int layer = 0; layer < layers; ++layer) {
    const bool sliding = types.empty() ? slides(layer) : types[layer] == "sliding_attention";
    windows[layer] = sliding ? window : 0;
    if (!types.empty() && (sliding ? window == 0 : types[layer] != "full_attention")) {
      json.Refuse("layer_types",
                  "each must be full_attention, or sliding_attention with a window turned on.");
    }
  }
  return windows;
}

}  // namespace ballast
