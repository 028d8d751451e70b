// Phi-3 is Llama with its projections stored joined, dropout on each branch, and LongRoPE.
#include "worker/trainer/model/families/decoder.h"

namespace ballast {
namespace {

Rope ReadPhiRope(const Settings& json, int64_t head_size, int64_t max_positions) {
  const Settings rope = RopeSettingsIn(json);
  constexpr char kPart[] = "partial_rotary_factor";
  const double part = rope.Positive(kPart, json.Positive(kPart, 1));
  const auto size = static_cast<int64_t>(static_cast<double>(head_size) * std::min(part, 1.0));
  if (part > 1 || size == 0 || size % 2 != 0) {
    (rope.Has(kPart) ? rope : json).Refuse(kPart, "it must leave an even part of each head.");
  }
  const RopeBasis basis{.size = size,
                        .max_positions = max_positions,
                        .theta = json.Positive("rope_theta", 10000),
                        .context = json.Positive("original_max_position_embeddings", 4096)};
  const std::string kind = rope.Text(RopeKindKey(rope), "default");
  // The others are earlier names of it.
  if (kind == "longrope" || kind == "su" || kind == "yarn") return LongRope(rope, basis);
  if (kind != "default") rope.Refuse(RopeKindKey(rope), "it must be default or longrope.");
  return ScaledRope(rope, basis);
}

void Describe(const Settings& json, Model& model) {
  const Decoder d(json, {.max_positions = 4096, .norm_epsilon = 1e-5, .padding_id = 32000},
                  model.config);
  const Activation activation = ReadActivation(json, "hidden_act", "silu");
  const Rope rope = ReadPhiRope(json, d.heads.size, model.config.max_positions);
  const int64_t window = ReadWindow(json, 0);
  const double dropout = json.Share("resid_pdrop", 0);
  const int64_t joined = d.heads.query_width() + (2 * d.heads.key_width());

  d.AddUnits(model, [&](UnitBuilder& block, int /*layer*/, Value x) {
    Value h = block.RmsNorm("input_layernorm", x, d.norm);
    h = block.Linear({{"self_attn.qkv_proj", joined}}, h);
    h = block.Attention(block.Rotate(h, d.heads, rope), d.Attention(window));
    h = block.Linear({{"self_attn.o_proj", d.hidden}}, h);
    x = block.Add(block.Dropout(h, dropout), x);

    h = block.RmsNorm("post_attention_layernorm", x, d.norm);
    h = block.Gate(block.Linear({{"mlp.gate_up_proj", 2 * d.intermediate}}, h), activation);
    h = block.Linear({{"mlp.down_proj", d.hidden}}, h);
    return block.Add(block.Dropout(h, dropout), x);
  });
}

}  // namespace

Family Phi3() {
  return {.model_type = "phi3",
          .describe = Describe,
          .upstreamed_class = "modeling_phi3.Phi3ForCausalLM"};
}

}  // namespace ballast
