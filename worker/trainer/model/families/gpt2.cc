#include <cmath>

#include "worker/trainer/model/families/decoder.h"

namespace ballast {
namespace {

void Describe(const Settings& json, Model& model) {
  // transformers takes the Llama spellings too, and prefers them.
  const auto either = [&](const char* alias, const char* key, int64_t most, int64_t fallback) {
    return json.Integer(json.Has(alias) ? alias : key, 1, most, fallback);
  };
  ModelConfig& config = model.config;
  const int64_t hidden = config.hidden = either("hidden_size", "n_embd", kMaxWidth, 768);
  const int64_t inner = json.Integer("n_inner", 1, kMaxWidth, 4 * hidden);
  const auto layers = static_cast<int>(either("num_hidden_layers", "n_layer", kMaxLayers, 12));
  const int64_t count = either("num_attention_heads", "n_head", kMaxHeads, 12);
  if (hidden % count != 0) json.Refuse("n_head", "it must divide n_embd.");
  const Heads heads{.queries = count, .key_values = count, .size = hidden / count};
  config.max_positions = either("max_position_embeddings", "n_positions", kMaxTokens, 1024);
  config.tied = json.Flag("tie_word_embeddings", true);
  const Activation activation = ReadActivation(json, "activation_function", "gelu_new");
  const double epsilon = json.Positive("layer_norm_epsilon", 1e-5);
  const double scale = json.Flag("scale_attn_weights", true) ? 1 / std::sqrt(heads.size) : 1;
  const bool by_depth = json.Flag("scale_attn_by_inverse_layer_idx", false);
  const double dropout = json.Share("resid_pdrop", 0.1);
  const LinearOptions inward{.bias = true, .transposed = true};
  // The layers that write to the residual stream start smaller.
  const LinearOptions outward{
      .bias = true, .transposed = true, .init_divisor = std::sqrt(2 * layers)};

  UnitBuilder::AddEmbedding(model, "transformer.wte", [&](UnitBuilder& unit, Value) {
    const Value tokens = unit.Embedding({.module = "transformer.wte"}, config.vocabulary);
    const Value positions =
        unit.Embedding({.module = "transformer.wpe", .by_position = true}, config.max_positions);
    return unit.Dropout(unit.Add(tokens, positions), json.Share("embd_pdrop", 0.1));
  });
  for (int layer = 0; layer < layers; ++layer) {
    const op::Attention attention{.heads = heads,
                                  .scale = by_depth ? scale / (layer + 1) : scale,
                                  .dropout = json.Share("attn_pdrop", 0.1)};
    const auto body = [&](UnitBuilder& block, Value x) {
      Value h = block.LayerNorm("ln_1", x, epsilon);
      h = block.Attention(block.Linear({{"attn.c_attn", 3 * hidden}}, h, inward), attention);
      h = block.Linear({{"attn.c_proj", hidden}}, h, outward);
      x = block.Add(block.Dropout(h, dropout), x);

      h = block.LayerNorm("ln_2", x, epsilon);
      h = block.Activate(block.Linear({{"mlp.c_fc", inner}}, h, inward), activation);
      h = block.Linear({{"mlp.c_proj", hidden}}, h, outward);
      return block.Add(block.Dropout(h, dropout), x);
    };
    UnitBuilder::AddBlock(model, absl::StrCat("transformer.h.", layer), body);
  }
  UnitBuilder::AddHead(model, [&](UnitBuilder& unit, Value x) {
    return unit.LayerNorm("transformer.ln_f", x, epsilon);
  });
}

}  // namespace

Family Gpt2() { return {.model_type = "gpt2", .describe = Describe}; }

}  // namespace ballast
