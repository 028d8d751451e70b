#include "worker/trainer/memory/estimate.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "common/base/units.h"
#include "worker/trainer/device/capability.h"
#include "worker/trainer/kernels/choices.h"
#include "worker/trainer/kernels/code_book.h"
#include "worker/trainer/sharding/shard_layout.h"

namespace ballast {
namespace {

constexpr double kFloat = 4;
// LibTorch takes cuBLAS's workspaces from its allocator.
constexpr double kCudaWorkspaceBytes = 33 << 20;

double Real(int64_t count) { return static_cast<double>(count); }

double MomentBytes(const Parameter& parameter, const v1::JobSpec& spec) {
  const bool quantized =
      spec.optimizer().type() == "adamw_8bit" && parameter.elements() >= kSmallestQuantized;
  return 2 * Real(parameter.elements()) * (quantized ? 1 + (kFloat / kBlock) : kFloat);
}

int64_t Whole(double bytes) { return static_cast<int64_t>(std::min(bytes, 0x1p62)); }

// Of the usual large card of that generation: the A100, the RTX 3090 and 4090, and the H100.
double Multiprocessors(int capability) {
  if (capability == 80) return 108;
  if (capability == 86) return 82;
  return capability == 89 ? 128 : 132;
}

int LargestBlock(const Model& model) {
  std::vector<int64_t> elements(model.units());
  for (const Parameter& parameter : model.parameters)
    elements[parameter.unit] += parameter.elements();
  return static_cast<int>(std::max_element(elements.begin() + 1, elements.end() - 1) -
                          elements.begin());
}

// What a node keeps for its backward pass, for each token.
struct Saved {
  bool input = false;
  bool result = false;
  double other_bytes = 0;
};

class Estimate {
 public:
  Estimate(const Workload& work, const v1::Layout& layout, bool redone = false)
      : model_(work.model),
        spec_(work.spec),
        layout_(layout),
        buckets_(LayOutBuckets(model_, spec_.resources().ranks())),
        on_cpu_(work.compute_capability == 0),
        fused_(UsesFusedKernels(spec_.training().kernels())),
        recompute_(layout.recompute_activations()),
        redone_(redone),
        element_(redone && !IsAmpereOrLater(work.compute_capability)
                     ? kFloat
                     : Real(SizeOf(DTypeOfPrecision(spec_.training().precision())))),
        widens_(on_cpu_ && element_ < kFloat),
        has_flash_(IsAmpereOrLater(work.compute_capability)),
        multiprocessors_(Multiprocessors(work.compute_capability)),
        length_(work.plan.train().longest_row()),
        block_(LargestBlock(model_)) {
    const v1::JobSpec& spec = work.spec;
    const v1::Plan& plan = work.plan;
    const auto rows_of = [&](const v1::TokenSet& set) {
      const int64_t batch = std::min<int64_t>(spec.training().batch_size(), set.rows());
      return Real(std::min(CeilDiv(layout.micro_batch_size(), redone && element_ == kFloat ? 2 : 1),
                           CeilDiv(batch, spec.resources().ranks())));
    };
    tokens_ = rows_of(plan.train()) * length_;
    targets_ = rows_of(plan.train()) * plan.train().most_targets();
    // Text is cut into rows of one length, but for the last.
    uneven_ = Real(plan.train().tokens()) <= Real(plan.train().rows() - 1) * length_;
    lengths_ = uneven_ ? rows_of(plan.train()) : 1;
    validation_tokens_ = rows_of(plan.validation()) * plan.validation().longest_row();
    const auto in_chunks = [&](const v1::TokenSet& set) {
      const bool can = !model_.module || model_.module->saved_in_mlps() > 0;
      return rows_of(set) * Real(std::min<int64_t>(set.longest_row(), can ? kMlpChunk : INT64_MAX));
    };
    mlp_tokens_ = recompute_ ? in_chunks(plan.train()) : tokens_;
    validation_mlp_tokens_ = in_chunks(plan.validation());
  }

  double Peak() const {
    const ModelConfig& c = model_.config;
    const int head = model_.head_unit();
    const double hidden = Real(c.hidden) * element_;
    const auto [before_activation, after_activation] = MlpWidths();
    const double inner = after_activation * element_;
    const bool in_chunks = mlp_tokens_ < tokens_;
    // An MLP that runs in chunks keeps its input.
    const double outside_mlp =
        tokens_ * (SavedPerToken(/*in_mlp=*/false) + (in_chunks ? hidden : 0));
    const double mlp = mlp_tokens_ * SavedPerToken(/*in_mlp=*/true);
    const double block = outside_mlp + mlp;
    // One input is on its way to or from the host.
    const double inputs = layout_.offload() == "all" ? std::min(2, head - 1) : head - 1;
    const double saved = (inputs * tokens_ * hidden) + (recompute_ ? 0 : Real(head - 1) * block) +
                         WindowMasks() +
                         (c.tied ? Unreduced(0) : Unreduced(0, /*only_shared=*/true));

    const double in_head = Gathered(head) + Gathered(block_) + Unreduced(head) +
                           ((tokens_ + (2 * targets_)) * hidden) + InLoss(targets_);
    // The head's weights arrive during the last block's forward pass.
    const double below_head = Gathered(head) + Gathered(block_) + (2 * tokens_ * hidden) +
                              (recompute_ ? mlp : 0) + std::max(mlp_tokens_ * inner, Dequantized());
    // The unit above is still being reduced. Below the last block, one block's activations are
    // gone.
    const double above = std::max(InFlight(head), InFlight(block_) - (recompute_ ? 0 : block));
    const double in_mlp =
        (mlp_tokens_ * InActivation() * inner) + Dequantized() + (in_chunks ? tokens_ * hidden : 0);
    const double in_attention =
        (tokens_ * (InAttention() - (in_chunks ? hidden : 0))) - (mlp_tokens_ * 2 * inner);
    const double in_block = (2 * Gathered(block_)) + Unreduced(block_) + above +
                            (recompute_ ? block : 0) + (tokens_ * hidden) +
                            std::max(in_mlp, in_attention) +
                            InMatmul(mlp_tokens_, before_activation) + InAutograd();
    const double in_embedding =
        std::max({Gathered(0) + Gathered(block_), Unreduced(0) + InFlight(block_), InFlight(0)});
    const double evaluating =
        Gathered(head) + Gathered(block_) + (validation_tokens_ * 3 * hidden) +
        std::max((validation_mlp_tokens_ * 3 * inner) + Dequantized(), InLoss(validation_tokens_));
    return Lasting() + std::max({saved + std::max({below_head, in_head, in_block}), in_embedding,
                                 evaluating, InProof()});
  }

  double Resting() const {
    double bytes = layout_.offload().empty() ? Moments() : 0;
    for (const BucketLayout& bucket : buckets_) {
      const Keeping kept = WhatIsKept(bucket, spec_, layout_);
      if (bucket.trainable) bytes += kFloat * Real(bucket.full_elements) / kBlock;
      if (!kept.on_host) {
        bytes += Shards(bucket);
      } else if (!kept.streamed) {
        bytes += Real(bucket.shard_elements * SizeOf(kept.type));
      }
    }
    return bytes;
  }

  double OnHost() const {
    double bytes = layout_.offload().empty() ? 0 : Moments();
    for (const BucketLayout& bucket : buckets_) {
      const Keeping kept = WhatIsKept(bucket, spec_, layout_);
      if (!kept.on_host) continue;
      bytes += Shards(bucket);
      if (bucket.trainable) bytes += Real(bucket.shard_elements * SizeOf(kept.type));
    }
    if (layout_.offload() != "all") return bytes;
    // LibTorch rounds pinned memory up to a power of two.
    const double input =
        std::exp2(std::ceil(std::log2(tokens_ * Real(model_.config.hidden) * element_)));
    // Shorter micro-batches leave blocks of the smaller sizes in its cache.
    return bytes + (Real(model_.head_unit() - 1) * input * (uneven_ ? 2 : 1));
  }

 private:
  double Moments() const {
    double bytes = 0;
    for (const Parameter& parameter : model_.parameters) {
      if (parameter.trainable) bytes += MomentBytes(parameter, spec_);
    }
    return bytes / spec_.resources().ranks();
  }

  // Of its weights and their gradient.
  static double Shards(const BucketLayout& bucket) {
    return Real(bucket.Bytes(bucket.shard_elements)) * (bucket.trainable ? 2 : 1);
  }

  // With the whole buffers that are kept, of which the shards are parts.
  double Lasting() const {
    double bytes = Resting() + (on_cpu_ ? 0 : kCudaWorkspaceBytes);
    for (const BucketLayout& bucket : buckets_) {
      const Keeping kept = WhatIsKept(bucket, spec_, layout_);
      const int64_t others = bucket.full_elements - bucket.shard_elements;
      if (kept.weights) {
        const bool holds_shard = kept.type == bucket.type || kept.on_host;
        bytes +=
            Real(bucket.Length(holds_shard ? others : bucket.full_elements) * SizeOf(kept.type));
      }
      if (kept.gradient) bytes += kFloat * Real(others);
    }
    return bytes;
  }

  double Gathered(int stage) const { return Gathered(stage, element_, !redone_); }

  double Gathered(int stage, double element, bool in_usual_type) const {
    double bytes = 0;
    for (const BucketLayout& bucket : buckets_) {
      if (!StageUses(model_, stage, bucket)) continue;
      if (WhatIsKept(bucket, spec_, layout_).weights && (in_usual_type || bucket.quantized()))
        continue;
      bytes += Real(bucket.Length(bucket.full_elements)) * (bucket.quantized() ? 1 : element);
    }
    return bytes;
  }

  double Dequantized() const { return Dequantized(element_); }

  // A native family has one matrix at a time, and transformers' module is lent the whole block's.
  // Its backward pass asks for a matrix again.
  double Dequantized(double element, bool backward = true) const {
    int64_t all = 0;
    int64_t largest = 0;
    for (const Parameter& each : model_.parameters) {
      if (each.unit != block_ || !each.quantized()) continue;
      all += each.elements();
      largest = std::max(largest, each.elements());
    }
    const int64_t run = fused_ ? 0 : std::min(largest, DequantizedRun(on_cpu_) * nf4::kGroupValues);
    return (Real(model_.module ? all + (backward ? largest : 0) : largest) * element) +
           (Real(run) * 9);
  }

  // Before its first step, transformers' module runs a few tokens in fp32.
  double InProof() const {
    if (!model_.module || !layout_.rows().empty()) return 0;
    constexpr double kTokens = 22;
    const int head = model_.head_unit();
    const bool usual = spec_.training().precision() == "fp32";
    const double block = Gathered(block_, kFloat, usual);
    const double saved = kTokens * Real(head - 1) * kFloat *
                         (model_.module->saved_per_token() - model_.module->saved_in_mlps());
    return block + saved +
           std::max(Gathered(head, kFloat, usual) +
                        std::max(Unreduced(head), Dequantized(kFloat, /*backward=*/false)),
                    block + Dequantized(kFloat) + Unreduced(block_) + InFlight(head));
  }

  double Unreduced(int unit, bool only_shared = false) const {
    double bytes = 0;
    for (const BucketLayout& bucket : buckets_) {
      if (bucket.unit != unit || !bucket.trainable || (only_shared && !bucket.shared)) continue;
      if (!WhatIsKept(bucket, spec_, layout_).gradient)
        bytes += kFloat * Real(bucket.full_elements);
    }
    return bytes;
  }

  // On the CPU, with what the other ranks send.
  double InFlight(int unit) const {
    double bytes = Unreduced(unit);
    for (const BucketLayout& bucket : buckets_) {
      if (!on_cpu_ || bucket.unit != unit || !bucket.trainable) continue;
      bytes += kFloat * Real(bucket.full_elements - bucket.shard_elements);
    }
    return bytes;
  }

  // Autograd makes the gradients of all but linear layers in the compute type, and an adapter on
  // such a weight makes a second weight.
  double InAutograd() const {
    int64_t elements = 0;
    for (const Parameter& each : model_.parameters) {
      if (each.unit == block_ && each.role == Parameter::Role::kOther) elements += each.elements();
    }
    return Real(elements) * element_ * (model_.lora ? 2 : 1);
  }

  // LibTorch's 16-bit matmuls on the CPU widen all three matrices.
  double InMatmul(double tokens, double width) const {
    const double hidden = Real(model_.config.hidden);
    return widens_ && !fused_ ? kFloat * ((width * hidden) + (tokens * (width + hidden))) : 0;
  }

  const std::vector<Node>& Block() const { return model_.graph[block_].nodes; }

  std::pair<double, double> MlpWidths() const {
    if (const auto& module = model_.module) {
      const double widest = module->widest_saved() + (module->saved_per_pair() * length_ / 2);
      return {widest, widest};
    }
    std::pair<int64_t, int64_t> widest;
    for (const Node& node : Block()) {
      if (!node.Is<op::Gate>() && !node.Is<op::Activate>()) continue;
      widest = std::max(widest, {Block()[node.inputs[0]].width, node.width});
    }
    return {Real(widest.first), Real(widest.second)};
  }

  // The tensors of its width that the activation's backward pass makes.
  double InActivation() const {
    const bool by_autograd = std::ranges::any_of(
        Block(), [](const Node& node) { return node.Is<op::Gate>() && !node.recomputes(); });
    if (model_.module) return 3;
    return by_autograd ? 4 : (fused_ ? 1 : 3);
  }

  bool UsesFlash(const op::Attention& attention) const {
    return has_flash_ && FlashTakes(element_ < kFloat, attention.heads.size);
  }

  double InFlash(double width, double heads) const {
    // To be repeatable it sums the queries' gradient in enough parts to fill the card.
    const double parts = spec_.training().deterministic()
                             ? std::ceil(multiprocessors_ / (tokens_ / length_ * heads))
                             : 1;
    return width * ((parts * kFloat) + (4 * element_));
  }

  // For each token, in attention's backward pass, by when the MLP's activations are gone.
  double InAttention() const {
    if (const auto& module = model_.module) {
      // Its heads are taken to be of the usual size.
      constexpr int kHeadSize = 128;
      const double hidden = Real(model_.config.hidden);
      const bool flash = has_flash_ && FlashTakes(element_ < kFloat, kHeadSize);
      return std::max(3 * module->widest_outside_mlps() * element_,
                      flash ? InFlash(hidden, std::ceil(hidden / kHeadSize)) : 0);
    }
    double bytes = 0;
    for (const Node& node : Block()) {
      const auto* attention = std::get_if<op::Attention>(&node.op);
      if (attention == nullptr || !UsesFlash(*attention)) continue;
      bytes = std::max(bytes, InFlash(Real(node.width), Real(attention->heads.queries)));
    }
    return bytes;
  }

  double InLoss(double targets) const {
    const double rows =
        std::min(targets, Real(HeadChunk(on_cpu_, model_.config.vocabulary, model_.TrainsHead())));
    const double logits = rows * Real(model_.config.vocabulary);
    // LibTorch's softmax makes its result in fp32, from an fp32 copy.
    const double softmax = fused_ ? 0
                                  : std::min(rows, Real(kSoftmaxChunk)) *
                                        Real(model_.config.vocabulary) * kFloat *
                                        (element_ < kFloat ? 2 : 1);
    return (logits * element_) + std::max(softmax, InMatmul(rows, Real(model_.config.vocabulary)));
  }

  // Attention keeps a mask for each length of row, in each layer whose window is shorter; flash
  // attention is only told the window.
  double WindowMasks() const {
    int64_t masks = 0;
    for (const Unit& unit : model_.graph) {
      masks += std::ranges::count_if(unit.nodes, [&](const Node& node) {
        const auto* op = std::get_if<op::Attention>(&node.op);
        return op != nullptr && !UsesFlash(*op) && op->window > 0 && Real(op->window) < length_;
      });
    }
    return Real(recompute_ ? std::min<int64_t>(masks, 1) : masks) * lengths_ * length_ * length_ *
           (on_cpu_ ? kFloat : element_);
  }

  // What the tape keeps of one block for each token, besides its input: in its MLP, or elsewhere.
  double SavedPerToken(bool in_mlp) const {
    if (const auto& module = model_.module) {
      const double all = module->saved_per_token() + (module->saved_per_pair() * length_);
      return (in_mlp ? module->saved_in_mlps() : all - module->saved_in_mlps()) * element_;
    }
    std::set<Value> kept;
    double bytes = 0;
    for (Value index = 1, mlp_end = 0; index < std::ssize(Block()); ++index) {
      if (model_.graph[block_].BeginsMlp(index)) mlp_end = index + 3;
      if ((index < mlp_end) != in_mlp) continue;
      const Saved saved = SavedBy(Block()[index]);
      if (saved.input) kept.insert(Block()[index].inputs[0]);
      if (saved.result) kept.insert(index);
      bytes += saved.other_bytes;
    }
    kept.erase(0);
    for (const Value value : kept) bytes += Real(Block()[value].width) * element_;
    return bytes;
  }

  Saved SavedBy(const Node& node) const {
    const double width = Real(node.width);
    if (const auto* linear = std::get_if<op::Linear>(&node.op)) {
      return SavedBy(*linear, Block()[node.inputs[0]]);
    }
    if (const auto* attention = std::get_if<op::Attention>(&node.op)) return SavedBy(*attention);
    if (const auto* norm = std::get_if<op::GroupRmsNorm>(&node.op)) {
      return {.other_bytes = Real(norm->groups * norm->size) * element_};
    }
    if (node.Is<op::Dropout>()) return {.other_bytes = width};
    if (node.recomputes() || node.Is<op::LayerNorm>()) return {.input = true};
    // Autograd keeps these.
    if (node.Is<op::Activate>()) return {.input = true, .result = true};
    if (node.Is<op::Gate>())
      return {.input = true, .result = true, .other_bytes = width * element_};
    return {};
  }

  Saved SavedBy(const op::Attention& attention) const {
    const double queries = Real(attention.heads.query_width());
    const double keys = Real(attention.heads.key_width());
    double bytes = widens_ ? 2 * (queries + keys) * kFloat : 0;
    if (!on_cpu_ && !UsesFlash(attention) && keys < queries) bytes += 2 * queries * element_;
    if (on_cpu_ && attention.dropout > 0) {
      bytes += 3 * Real(attention.heads.queries) * length_ * kFloat;
    }
    return {.input = !widens_, .result = !widens_, .other_bytes = bytes};
  }

  // It keeps its input only if it, or its adapter, is trained; and not one that is recomputed.
  Saved SavedBy(const op::Linear& linear, const Node& input) const {
    Saved saved;
    for (const std::string& module : linear.modules) {
      const bool adapted = model_.Find(module + kLoraA) != nullptr;
      const bool drops = adapted && model_.lora->dropout > 0;
      if (adapted) saved.other_bytes += Real(model_.lora->rank) * element_;
      if (drops) saved.other_bytes += Real(input.width) * (element_ + 1);
      const bool needs = model_.Find(module + ".weight")->trainable || (adapted && !drops);
      saved.input = saved.input || (needs && !input.recomputes());
    }
    return saved;
  }

  const Model& model_;
  const v1::JobSpec& spec_;
  const v1::Layout& layout_;
  std::vector<BucketLayout> buckets_;
  bool on_cpu_;
  bool fused_;
  bool recompute_;
  bool redone_;
  // Bytes in an element of the compute type.
  double element_;
  // The CPU's attention, and LibTorch's matmuls there, take 16-bit values as fp32.
  bool widens_;
  bool has_flash_;
  double multiprocessors_;
  double length_;
  // It stands for all.
  int block_;
  double tokens_ = 0;
  double targets_ = 0;
  // Those that an MLP runs on at a time.
  double mlp_tokens_ = 0;
  double validation_mlp_tokens_ = 0;
  // How many lengths the rows of a micro-batch may have.
  double lengths_ = 0;
  bool uneven_ = false;
  double validation_tokens_ = 0;
};

}  // namespace

int64_t EstimatePeakBytes(const Workload& work, const v1::Layout& layout, bool redone) {
  return Whole(Estimate(work, layout, redone).Peak());
}

int64_t RestingBytes(const Workload& work, const v1::Layout& layout) {
  return Whole(Estimate(work, layout).Resting());
}

int64_t EstimateHostBytes(const Workload& work, const v1::Layout& layout) {
  return layout.offload().empty() ? 0 : Whole(Estimate(work, layout).OnHost());
}

int64_t CheckpointBytes(const Model& model, const v1::JobSpec& spec) {
  double bytes = 0;
  for (const Parameter& parameter : model.parameters) {
    if (!parameter.trainable) continue;
    bytes += (kFloat * Real(parameter.elements())) + MomentBytes(parameter, spec);
  }
  return static_cast<int64_t>(bytes);
}

}  // namespace ballast
