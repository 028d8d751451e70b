#include "worker/trainer/model/network.h"

#include "worker/trainer/kernels/ops.h"

namespace ballast {
namespace {

// The layers of one forward call.
class Layers {
 public:
  Layers(const Model& model, const Weights& weights, bool training)
      : model_(model), config_(model.config), weights_(weights), training_(training) {}

  at::Tensor Embedding(const at::Tensor& ids) const {
    at::Tensor x = Embed(weights_.at(model_.embedding().name), ids, config_.padding_id);
    if (!config_.gpt2) return x;
    return Drop(x + weights_.at("transformer.wpe.weight").narrow(0, 0, ids.size(1)),
                config_.embedding_dropout);
  }

  at::Tensor LlamaBlock(int layer, at::Tensor x, const at::Tensor& frequencies) const {
    const std::string block = model_.UnitName(layer + 1);
    at::Tensor h = Norm(block + ".input_layernorm", x);
    at::Tensor q = Heads(Project(block + ".self_attn.q_proj", h));
    at::Tensor k = Heads(Project(block + ".self_attn.k_proj", h));
    const at::Tensor v = Heads(Project(block + ".self_attn.v_proj", h));
    if (config_.qk_norm) {
      q = Norm(block + ".self_attn.q_norm", q);
      k = Norm(block + ".self_attn.k_norm", k);
    }
    Rotate(q, k, frequencies);
    x = x + Project(block + ".self_attn.o_proj", Attention(layer, q, k, v));

    h = Norm(block + ".post_attention_layernorm", x);
    const at::Tensor gate = Activate(Project(block + ".mlp.gate_proj", h));
    return x + Project(block + ".mlp.down_proj", gate * Project(block + ".mlp.up_proj", h));
  }

  at::Tensor Gpt2Block(int layer, at::Tensor x) const {
    const std::string block = model_.UnitName(layer + 1);
    const auto qkv = Project(block + ".attn.c_attn", Norm(block + ".ln_1", x)).chunk(3, -1);
    const at::Tensor mixed = Attention(layer, Heads(qkv[0]), Heads(qkv[1]), Heads(qkv[2]));
    x = x + Drop(Project(block + ".attn.c_proj", mixed), config_.residual_dropout);

    const at::Tensor h = Activate(Project(block + ".mlp.c_fc", Norm(block + ".ln_2", x)));
    return x + Drop(Project(block + ".mlp.c_proj", h), config_.residual_dropout);
  }

  at::Tensor Loss(const at::Tensor& x, const MicroBatch& batch) const {
    // Prompts and padding need no logits.
    const at::Tensor h = Norm(config_.gpt2 ? "transformer.ln_f" : "model.norm",
                              x.flatten(0, 1).index_select(0, batch.places));
    const at::Tensor& head = weights_.at(config_.tied ? model_.embedding().name : kHeadWeight);
    const at::Tensor logits = Linear(h, head).to(at::kFloat);
    return at::cross_entropy_loss(logits, batch.targets, {}, at::Reduction::Sum);
  }

 private:
  at::Tensor Optional(const std::string& name) const {
    const auto found = weights_.find(name);
    return found == weights_.end() ? at::Tensor() : found->second;
  }

  at::Tensor Project(const std::string& module, const at::Tensor& x) const {
    const at::Tensor& weight = weights_.at(module + ".weight");
    at::Tensor y = Linear(x, config_.gpt2 ? weight.t() : weight, Optional(module + ".bias"));
    const at::Tensor down = Optional(module + ".lora_A.weight");
    if (!model_.lora || !down.defined()) return y;
    const at::Tensor narrow = Linear(Drop(x, model_.lora->dropout), down);
    return y.add(Linear(narrow, weights_.at(module + ".lora_B.weight")), model_.lora->scale());
  }

  at::Tensor Norm(const std::string& module, const at::Tensor& x) const {
    const at::Tensor& weight = weights_.at(module + ".weight");
    if (!config_.gpt2) return RmsNorm(x, weight, config_.norm_epsilon);
    return at::layer_norm(x, weight.sizes(), weight, weights_.at(module + ".bias"),
                          config_.norm_epsilon);
  }

  at::Tensor Heads(const at::Tensor& x) const { return x.unflatten(-1, {-1, config_.head_size}); }

  void Rotate(at::Tensor& q, at::Tensor& k, const at::Tensor& frequencies) const {
    const at::Tensor angles =
        at::outer(at::arange(q.size(1), frequencies.options()), frequencies).unsqueeze(1);
    const at::Tensor cos = (angles.cos() * config_.rope.amplitude).to(q.scalar_type());
    const at::Tensor sin = (angles.sin() * config_.rope.amplitude).to(q.scalar_type());
    for (at::Tensor* x : {&q, &k}) {
      const auto halves = x->chunk(2, -1);
      *x = at::cat({(halves[0] * cos) - (halves[1] * sin), (halves[1] * cos) + (halves[0] * sin)},
                   -1);
    }
  }

  at::Tensor Attention(int layer, const at::Tensor& q, const at::Tensor& k,
                       const at::Tensor& v) const {
    return Attend(q, k, v,
                  {.scale = config_.score_scales[layer],
                   .window = config_.windows[layer],
                   .dropout = training_ ? config_.attention_dropout : 0});
  }

  at::Tensor Activate(const at::Tensor& x) const {
    if (config_.activation == Activation::kSilu) return at::silu(x);
    if (config_.activation == Activation::kRelu) return at::relu(x);
    return at::gelu(x, config_.activation == Activation::kGeluTanh ? "tanh" : "none");
  }

  at::Tensor Drop(const at::Tensor& x, double share) const {
    return at::dropout(x, share, training_);
  }

  const Model& model_;
  const ModelConfig& config_;
  const Weights& weights_;
  bool training_;
};

}  // namespace

Network::Network(const Model& model, at::Device device)
    : model_(model),
      rope_frequencies_(at::tensor(model.config.rope.frequencies, at::kFloat).to(device)) {}

at::Tensor Network::Forward(int unit, const Weights& weights, const MicroBatch& batch,
                            const at::Tensor& x, bool training) const {
  const Layers layers(model_, weights, training);
  if (unit == 0) return layers.Embedding(batch.ids);
  if (unit == model_.head_unit()) return layers.Loss(x, batch);
  return model_.config.gpt2 ? layers.Gpt2Block(unit - 1, x)
                            : layers.LlamaBlock(unit - 1, x, rope_frequencies_);
}

bool Network::has_dropout() const {
  const ModelConfig& c = model_.config;
  return c.attention_dropout > 0 || c.residual_dropout > 0 || c.embedding_dropout > 0 ||
         (model_.lora && model_.lora->dropout > 0);
}

}  // namespace ballast
