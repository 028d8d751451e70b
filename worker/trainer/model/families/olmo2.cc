// OLMo 2 norms what each branch returns, not what it takes, and all heads' queries as one.
#include "worker/trainer/model/families/decoder.h"

namespace ballast {
namespace {

void Describe(const Settings& json, Model& model) {
  const Decoder d(json, {.max_positions = 2048, .norm_epsilon = 1e-5, .padding_id = 1},
                  model.config);
  const bool bias = json.Flag("attention_bias", false);
  const Activation activation = ReadActivation(json, "hidden_act", "silu");
  const Rope rope = ReadRope(json, d.heads.size, model.config.max_positions);
  const int64_t queries = d.heads.query_width();

  d.AddUnits(model, [&](UnitBuilder& block, int /*layer*/, Value x) {
    Value h = d.QueriesKeysValues(block, x, bias);
    h = block.GroupRmsNorm({"self_attn.q_norm", 0, 1, queries, d.norm}, h);
    h = block.GroupRmsNorm({"self_attn.k_norm", queries, 1, d.heads.key_width(), d.norm}, h);
    h = block.Attention(block.Rotate(h, d.heads, rope), d.Attention(0));
    h = block.Linear({{"self_attn.o_proj", d.hidden}}, h, {.bias = bias});
    x = block.Add(block.RmsNorm("post_attention_layernorm", h, d.norm), x);

    h = d.GatedMlp(block, x, activation, /*bias=*/false);
    return block.Add(block.RmsNorm("post_feedforward_layernorm", h, d.norm), x);
  });
}

}  // namespace

Family Olmo2() { return {.model_type = "olmo2", .describe = Describe}; }

}  // namespace ballast
