#include "worker/trainer/model/config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "absl/strings/str_join.h"
#include "worker/trainer/model/settings.h"

namespace ballast {
namespace {

enum class Bias : uint8_t { kNever, kAlways, kByConfig };
enum class Windows : uint8_t { kNone, kAllLayers, kByLayer };

// How a Llama-like family differs from the others. Defaults are transformers'.
struct Family {
  std::string_view model_type;
  Bias qkv_bias = Bias::kNever;
  Bias output_bias = Bias::kNever;
  Bias mlp_bias = Bias::kNever;
  bool qk_norm = false;
  Windows windows = Windows::kNone;
  // 0 to follow from the number of heads.
  int64_t default_key_value_heads = 0;
  int64_t default_head_size = 0;
  int64_t default_max_positions = 32768;
};

// clang-format off
constexpr std::array kFamilies = {
    Family{.model_type = "llama", .qkv_bias = Bias::kByConfig, .output_bias = Bias::kByConfig,
           .mlp_bias = Bias::kByConfig, .default_max_positions = 2048},
    Family{.model_type = "mistral", .windows = Windows::kAllLayers, .default_key_value_heads = 8,
           .default_max_positions = 131072},
    Family{.model_type = "qwen2", .qkv_bias = Bias::kAlways, .windows = Windows::kByLayer,
           .default_key_value_heads = 32},
    Family{.model_type = "qwen3", .qkv_bias = Bias::kByConfig, .output_bias = Bias::kByConfig,
           .qk_norm = true, .windows = Windows::kByLayer, .default_key_value_heads = 32,
           .default_head_size = 128},
};
// clang-format on

// Beyond any real model, and low enough that no product of them overflows.
constexpr int64_t kMaxWidth = 1 << 20;
constexpr int64_t kMaxHeads = 1 << 12;
constexpr int64_t kMaxLayers = 1 << 12;
constexpr int64_t kMaxTokens = 1 << 26;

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

std::vector<int64_t> ReadWindows(const Settings& json, Windows kind, int layers) {
  std::vector<int64_t> windows(layers, 0);
  const std::vector<std::string> types = json.Texts("layer_types");
  const bool on = kind == Windows::kAllLayers ||
                  (kind == Windows::kByLayer && json.Flag("use_sliding_window", false));
  const int64_t window = on && !json.IsExplicitNull("sliding_window")
                             ? json.Integer("sliding_window", 1, kMaxTokens, 4096)
                             : 0;
  if (!types.empty() && std::ssize(types) != layers) {
    json.Refuse("layer_types", "it must have one entry for each layer.");
    return windows;
  }
  const int64_t first =
      kind == Windows::kByLayer ? json.Integer("max_window_layers", 0, kMaxLayers, 28) : 0;
  for (int layer = 0; layer < layers; ++layer) {
    const bool slides = types.empty() ? layer >= first : types[layer] == "sliding_attention";
    windows[layer] = slides ? window : 0;
    if (!types.empty() && (slides ? window == 0 : types[layer] != "full_attention")) {
      json.Refuse("layer_types",
                  "each must be full_attention, or sliding_attention with a window turned on.");
    }
  }
  return windows;
}

void ReadLlamaLike(const Settings& json, const Family& family, ModelConfig& config) {
  config.hidden = json.Integer("hidden_size", 1, kMaxWidth);
  config.intermediate = json.Integer("intermediate_size", 1, kMaxWidth);
  config.layers = static_cast<int>(json.Integer("num_hidden_layers", 1, kMaxLayers));
  config.heads = json.Integer("num_attention_heads", 1, kMaxHeads);
  const bool own_default =
      family.default_key_value_heads > 0 && !json.IsExplicitNull("num_key_value_heads");
  config.key_value_heads =
      json.Integer("num_key_value_heads", 1, kMaxHeads,
                   own_default ? family.default_key_value_heads : config.heads);
  if (config.heads % config.key_value_heads != 0) {
    json.Refuse("num_key_value_heads", "it must divide num_attention_heads.");
  }
  config.head_size = json.Integer(
      "head_dim", 2, kMaxHeads,
      family.default_head_size > 0 ? family.default_head_size : config.hidden / config.heads);
  if (config.head_size == 0 || config.head_size % 2 != 0) {
    json.Refuse("head_dim", "it, or else hidden_size / num_attention_heads, must be even.");
  }
  config.max_positions =
      json.Integer("max_position_embeddings", 1, kMaxTokens, family.default_max_positions);

  const auto has_bias = [&](Bias rule, const char* key) {
    return rule == Bias::kAlways || (rule == Bias::kByConfig && json.Flag(key, false));
  };
  config.tied = json.Flag("tie_word_embeddings", false);
  config.qkv_bias = has_bias(family.qkv_bias, "attention_bias");
  config.output_bias = has_bias(family.output_bias, "attention_bias");
  config.mlp_bias = has_bias(family.mlp_bias, "mlp_bias");
  config.qk_norm = family.qk_norm;
  config.activation = ReadActivation(json, "hidden_act", "silu");
  config.norm_epsilon = json.Positive("rms_norm_eps", 1e-6);
  if (json.Has("pad_token_id")) {
    // Some configs hold -1, which PyTorch counts from the end.
    const int64_t id = json.Integer("pad_token_id", -config.vocabulary, config.vocabulary - 1);
    config.padding_id = (id + config.vocabulary) % config.vocabulary;
  }
  config.rope = ReadRope(json, config.head_size, config.max_positions);
  config.windows = ReadWindows(json, family.windows, config.layers);
  config.score_scales.assign(config.layers, 1 / std::sqrt(config.head_size));
  config.attention_dropout = json.Share("attention_dropout", 0);
}

void ReadGpt2(const Settings& json, ModelConfig& config) {
  // transformers takes the Llama spellings too, and prefers them.
  const auto either = [&](const char* alias, const char* key, int64_t most, int64_t fallback) {
    return json.Integer(json.Has(alias) ? alias : key, 1, most, fallback);
  };
  config.gpt2 = true;
  config.hidden = either("hidden_size", "n_embd", kMaxWidth, 768);
  config.intermediate = json.Integer("n_inner", 1, kMaxWidth, 4 * config.hidden);
  config.layers = static_cast<int>(either("num_hidden_layers", "n_layer", kMaxLayers, 12));
  config.heads = config.key_value_heads = either("num_attention_heads", "n_head", kMaxHeads, 12);
  if (config.hidden % config.heads != 0) json.Refuse("n_head", "it must divide n_embd.");
  config.head_size = config.hidden / config.heads;
  config.max_positions = either("max_position_embeddings", "n_positions", kMaxTokens, 1024);

  config.tied = json.Flag("tie_word_embeddings", true);
  config.activation = ReadActivation(json, "activation_function", "gelu_new");
  config.norm_epsilon = json.Positive("layer_norm_epsilon", 1e-5);
  config.windows.assign(config.layers, 0);
  const double scale = json.Flag("scale_attn_weights", true) ? 1 / std::sqrt(config.head_size) : 1;
  const bool by_depth = json.Flag("scale_attn_by_inverse_layer_idx", false);
  for (int layer = 0; layer < config.layers; ++layer) {
    config.score_scales.push_back(by_depth ? scale / (layer + 1) : scale);
  }
  config.attention_dropout = json.Share("attn_pdrop", 0.1);
  config.residual_dropout = json.Share("resid_pdrop", 0.1);
  config.embedding_dropout = json.Share("embd_pdrop", 0.1);
}

void RefuseWhatChangesTheMaths(const Settings& json) {
  if (json.IsOn("quantization_config")) {
    json.Refuse("quantization_config", "quantised weights cannot be trained. Use the original.");
  }
  for (const char* key : {"add_cross_attention", "is_encoder_decoder", "pruned_heads",
                          "per_layer_config", "rope_interleaved"}) {
    if (json.IsOn(key)) json.Refuse(key, "that is not supported.");
  }
  if (!json.Flag("is_causal", true)) json.Refuse("is_causal", "only causal models are supported.");
  if (json.IsOn("auto_map")) {
    json.Refuse("auto_map",
                "a model's own code is never run. Remove the key if the model is a standard one.");
  }
  for (const std::string& name : json.Texts("architectures")) {
    if (!name.ends_with("ForCausalLM") && !name.ends_with("LMHeadModel")) {
      json.Refuse("architectures", "only causal language models can be trained.");
    }
  }
}

}  // namespace

absl::StatusOr<ModelConfig> ParseModelConfig(const std::string& json) {
  ASSIGN_OR_RETURN(const Settings settings, Settings::Parse(json));
  const std::string type = settings.Text("model_type", "");
  const auto* family = std::ranges::find(kFamilies, type, &Family::model_type);
  if (family == kFamilies.end() && type != "gpt2") {
    const std::string known = absl::StrJoin(
        kFamilies, ", ", [](std::string* out, const Family& each) { *out += each.model_type; });
    settings.Refuse("model_type", absl::StrCat("the supported ones are ", known, " and gpt2."));
    return settings.status();
  }
  RefuseWhatChangesTheMaths(settings);

  ModelConfig config;
  config.vocabulary = settings.Integer("vocab_size", 1, kMaxTokens);
  config.init_deviation = settings.Positive("initializer_range", 0.02);
  const std::string stored = settings.Text("dtype", settings.Text("torch_dtype", ""));
  if (stored == "float16") config.declared_type = DType::kF16;
  if (stored == "bfloat16") config.declared_type = DType::kBF16;
  if (family == kFamilies.end()) {
    ReadGpt2(settings, config);
  } else {
    ReadLlamaLike(settings, *family, config);
  }
  RETURN_IF_ERROR(settings.status());
  return config;
}

}  // namespace ballast
