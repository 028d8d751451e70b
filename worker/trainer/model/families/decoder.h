// The settings and layers that most decoders spell as Llama does.
#pragma once

#include <vector>

#include "worker/trainer/model/families/registry.h"

namespace ballast {

// Beyond any real model, and low enough that no product of them overflows.
inline constexpr int64_t kMaxWidth = 1 << 20;
inline constexpr int64_t kMaxHeads = 1 << 12;
inline constexpr int64_t kMaxLayers = 1 << 12;
inline constexpr int64_t kMaxTokens = 1 << 26;

// What the family's config class in transformers takes for a key that is absent.
struct DecoderDefaults {
  // 0 to follow from the number of heads.
  int64_t key_value_heads = 0;
  int64_t head_size = 0;
  int64_t max_positions = 0;
  double norm_epsilon = 1e-6;
  int64_t padding_id = -1;
  bool tied = false;
};

struct Decoder {
  // Also sets what `config` lacks.
  Decoder(const Settings& json, const DecoderDefaults& defaults, ModelConfig& config);

  int layers;
  int64_t hidden;
  int64_t intermediate;
  Heads heads;
  NormOptions norm;
  int64_t padding_id = -1;
  double attention_dropout;

  using Block = absl::FunctionRef<Value(UnitBuilder& block, int layer, Value x)>;
  // model.embed_tokens, model.layers.N, model.norm and the head.
  void AddUnits(Model& model, Block block, double embedding_scale = 1) const;

  // self_attn.q_proj, k_proj and v_proj.
  Value QueriesKeysValues(UnitBuilder& block, Value x, bool bias) const;
  // self_attn.q_norm and k_norm, of each head.
  Value NormEachHead(UnitBuilder& block, Value x) const;
  // With scores divided by the root of the head size.
  op::Attention Attention(int64_t window) const;
  // mlp.gate_proj, up_proj and down_proj.
  Value GatedMlp(UnitBuilder& block, Value x, Activation activation, bool bias) const;
};

Activation ReadActivation(const Settings& json, const char* key, const char* fallback);

// sliding_window, where null means none and gives 0.
int64_t ReadWindow(const Settings& json, int64_t fallback);

// For each layer `window` or 0, by layer_types or else by `slides`.
std::vector<int64_t> ReadLayerWindows(const Settings& json, int layers, int64_t window,
                                      absl::FunctionRef<bool(int layer)> slides);

}  // namespace ballast
