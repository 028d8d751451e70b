#include "worker/trainer/model/network.h"

namespace ballast {

Network::Network(const Model& model, Weights weights, const Device& device, const Kernels& kernels)
    : model_(model),
      config_(model.config),
      weights_(std::move(weights)),
      device_(device),
      kernels_(kernels),
      rope_frequencies_(at::tensor(config_.rope.frequencies, at::kFloat).to(device.get())) {
  if (model.lora) trained_tokens_ = at::tensor(model.lora->tokens, at::kLong).to(device.get());
  for (const char* leaf : {".weight", kTokenRows}) {
    Weight* shared = config_.tied ? FindWeight(weights_, model.UnitName(0) + leaf) : nullptr;
    if (shared != nullptr) weights_[absl::StrCat(kHead, leaf)] = shared;
  }
}

Network::Input Network::Prepare(MicroBatch batch, std::optional<double> loss_factor) const {
  Input input{.batch = std::move(batch), .angles = {}, .loss_factor = loss_factor};
  if (input.batch.empty() || config_.gpt2) return input;
  const at::Tensor angles = at::outer(input.batch.positions.to(at::kFloat), rope_frequencies_);
  input.angles = {.cos = angles.cos().mul_(config_.rope.amplitude),
                  .sin = angles.sin().mul_(config_.rope.amplitude)};
  return input;
}

at::Tensor Network::Forward(int unit, const Input& input, const at::Tensor& x, Tape* tape) const {
  const Layers layers{.model = model_,
                      .weights = weights_,
                      .kernels = kernels_,
                      .trained_tokens = trained_tokens_,
                      .drops = input.loss_factor.has_value(),
                      .tape = tape};
  if (unit == 0) return Embedding(layers, input.batch);
  if (unit == model_.head_unit()) return Head(layers, input, x);
  return config_.gpt2 ? Gpt2Block(layers, unit, input, x) : LlamaBlock(layers, unit, input, x);
}

at::Tensor Network::Embedding(const Layers& layers, const MicroBatch& batch) const {
  at::Tensor x = layers.Embed(model_.UnitName(0), batch.ids, config_.padding_id);
  if (!config_.gpt2) return x;
  x.add_(layers.Embed("transformer.wpe", batch.positions, -1));
  return layers.Drop(x, config_.embedding_dropout);
}

at::Tensor Network::LlamaBlock(const Layers& layers, int unit, const Input& input,
                               const at::Tensor& x) const {
  const std::string block = model_.UnitName(unit) + ".";
  const std::string attention = block + "self_attn.";
  at::Tensor h = layers.Norm(block + "input_layernorm", x);
  h = layers.Project({attention + "q_proj", attention + "k_proj", attention + "v_proj"}, h);
  if (config_.qk_norm) {
    layers.NormHeads(attention + "q_norm", h, 0, config_.heads);
    layers.NormHeads(attention + "k_norm", h, config_.heads, config_.key_value_heads);
  }
  layers.Rotate(h, input.angles);
  h = layers.Attend(h, input.batch.rows, AttentionOf(unit));
  const at::Tensor stream = layers.Project({attention + "o_proj"}, h);

  h = layers.Norm(block + "post_attention_layernorm", stream, x);
  h = layers.Gate(layers.Project({block + "mlp.gate_proj", block + "mlp.up_proj"}, h));
  return layers.Project({block + "mlp.down_proj"}, h).add_(stream);
}

at::Tensor Network::Gpt2Block(const Layers& layers, int unit, const Input& input,
                              const at::Tensor& x) const {
  const std::string block = model_.UnitName(unit) + ".";
  at::Tensor h = layers.Project({block + "attn.c_attn"}, layers.Norm(block + "ln_1", x));
  h = layers.Attend(h, input.batch.rows, AttentionOf(unit));
  const at::Tensor stream =
      layers.Drop(layers.Project({block + "attn.c_proj"}, h), config_.residual_dropout);

  h = layers.Norm(block + "ln_2", stream, x);
  h = layers.Activate(layers.Project({block + "mlp.c_fc"}, h));
  h = layers.Project({block + "mlp.c_proj"}, h);
  return layers.Drop(h, config_.residual_dropout).add_(stream);
}

at::Tensor Network::Head(const Layers& layers, const Input& input, const at::Tensor& x) const {
  // Prompts need no logits.
  const at::Tensor h = layers.Norm(config_.gpt2 ? "transformer.ln_f" : "model.norm",
                                   layers.Select(x, input.batch.places));
  return layers.Loss(h, input.batch.targets, input.loss_factor);
}

AttentionOptions Network::AttentionOf(int unit) const {
  return {.heads = config_.heads,
          .key_value_heads = config_.key_value_heads,
          .scale = config_.score_scales[unit - 1],
          .window = config_.windows[unit - 1],
          .dropout = config_.attention_dropout,
          .has_cuda_flash = IsAmpereOrLater(device_.compute_capability())};
}

bool Network::has_dropout() const {
  return config_.attention_dropout > 0 || config_.residual_dropout > 0 ||
         config_.embedding_dropout > 0 || (model_.lora && model_.lora->dropout > 0);
}

}  // namespace ballast
