#include "worker/trainer/model/model.h"

#include <algorithm>
#include <cmath>

#include "worker/trainer/model/lora.h"

namespace ballast {
namespace {

using Role = Parameter::Role;

// Appends the parameters of one unit.
class UnitTable {
 public:
  UnitTable(Model& model, int unit, std::string prefix)
      : model_(model), unit_(unit), prefix_(std::move(prefix)) {}

  void Embedding(std::string_view module, int64_t rows) {
    Add(module, ".weight", {rows, model_.config.hidden}, Role::kEmbedding);
  }
  void Norm(std::string_view module, int64_t size) {
    Add(module, ".weight", {size}, Role::kNorm);
    if (model_.config.gpt2) Add(module, ".bias", {size}, Role::kBias);
  }
  void Linear(std::string_view module, int64_t in, int64_t out, bool bias) {
    // GPT-2's blocks store their matrices transposed.
    Add(module, ".weight", model_.config.gpt2 ? Shape{in, out} : Shape{out, in}, Role::kLinear);
    if (bias) Add(module, ".bias", {out}, Role::kBias);
  }

 private:
  void Add(std::string_view module, std::string_view leaf, Shape shape, Role role) {
    model_.parameters.push_back({.name = absl::StrCat(prefix_, module, leaf),
                                 .shape = std::move(shape),
                                 .role = role,
                                 .unit = unit_});
  }

  Model& model_;
  int unit_;
  std::string prefix_;
};

void AddLlamaBlock(const ModelConfig& c, UnitTable block) {
  const int64_t queries = c.heads * c.head_size;
  const int64_t keys = c.key_value_heads * c.head_size;
  block.Norm("input_layernorm", c.hidden);
  block.Linear("self_attn.q_proj", c.hidden, queries, c.qkv_bias);
  block.Linear("self_attn.k_proj", c.hidden, keys, c.qkv_bias);
  block.Linear("self_attn.v_proj", c.hidden, keys, c.qkv_bias);
  if (c.qk_norm) {
    block.Norm("self_attn.q_norm", c.head_size);
    block.Norm("self_attn.k_norm", c.head_size);
  }
  block.Linear("self_attn.o_proj", queries, c.hidden, c.output_bias);
  block.Norm("post_attention_layernorm", c.hidden);
  block.Linear("mlp.gate_proj", c.hidden, c.intermediate, c.mlp_bias);
  block.Linear("mlp.up_proj", c.hidden, c.intermediate, c.mlp_bias);
  block.Linear("mlp.down_proj", c.intermediate, c.hidden, c.mlp_bias);
}

void AddGpt2Block(const ModelConfig& c, UnitTable block) {
  block.Norm("ln_1", c.hidden);
  block.Linear("attn.c_attn", c.hidden, 3 * c.hidden, true);
  block.Linear("attn.c_proj", c.hidden, c.hidden, true);
  block.Norm("ln_2", c.hidden);
  block.Linear("mlp.c_fc", c.hidden, c.intermediate, true);
  block.Linear("mlp.c_proj", c.intermediate, c.hidden, true);
}

void AddParameters(Model& model) {
  const ModelConfig& c = model.config;
  UnitTable first(model, 0, "");
  first.Embedding(model.UnitName(0), c.vocabulary);
  if (c.gpt2) first.Embedding("transformer.wpe", c.max_positions);
  for (int unit = 1; unit <= c.layers; ++unit) {
    (c.gpt2 ? AddGpt2Block : AddLlamaBlock)(c, UnitTable(model, unit, model.UnitName(unit) + "."));
  }
  UnitTable last(model, model.head_unit(), "");
  last.Norm(c.gpt2 ? "transformer.ln_f" : "model.norm", c.hidden);
  if (!c.tied) last.Embedding("lm_head", c.vocabulary);
}

}  // namespace

double Lora::scale() const {
  return alpha / (rank_stabilized ? std::sqrt(rank) : static_cast<double>(rank));
}

std::string Model::UnitName(int unit) const {
  if (unit == 0) return config.gpt2 ? "transformer.wte" : "model.embed_tokens";
  if (unit == head_unit()) return "lm_head";
  return absl::StrCat(config.gpt2 ? "transformer.h." : "model.layers.", unit - 1);
}

const Parameter* Model::Find(std::string_view name) const {
  const auto found = std::ranges::find(parameters, name, &Parameter::name);
  return found == parameters.end() ? nullptr : &*found;
}

int64_t Model::CountParameters(bool trainable_only) const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters) {
    if (parameter.trainable || !trainable_only) count += parameter.elements();
  }
  return count;
}

absl::StatusOr<Model> DescribeModel(const v1::ModelSpec& spec, const v1::ModelSource& source) {
  absl::StatusOr<ModelConfig> config = ParseModelConfig(source.config_json());
  RETURN_IF_ERROR(Within(source.folder() + "/config.json", config.status()));
  Model model;
  model.config = *std::move(config);
  AddParameters(model);
  if (spec.has_lora()) RETURN_IF_ERROR(AddNewAdapters(spec.lora(), source, model));
  if (spec.has_adapter()) {
    RETURN_IF_ERROR(Within(source.adapter_folder() + "/adapter_config.json",
                           AddPeftAdapters(source.adapter_config_json(), model)));
  }
  return model;
}

}  // namespace ballast
