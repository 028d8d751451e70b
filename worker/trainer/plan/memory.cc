#include "worker/trainer/plan/memory.h"

#include <algorithm>
#include <map>

#include "common/records.h"
#include "common/spec.h"
#include "common/units.h"
#include "worker/trainer/optim/code_book.h"
#include "worker/trainer/sharding/shard_layout.h"

namespace ballast {
namespace {

// Room for the estimate's own error.
constexpr double kMargin = 1.15;
constexpr double kFloat = 4;
// An allowance, not a measurement, for cuBLAS's workspaces and the allocator's rounding.
constexpr double kCudaWorkspaceBytes = 128 << 20;

double Real(int64_t count) { return static_cast<double>(count); }

double MomentBytes(const Parameter& parameter, const v1::JobSpec& spec) {
  const bool quantized =
      spec.optimizer().type() == "adamw_8bit" && parameter.elements() >= kSmallestQuantized;
  return 2 * Real(parameter.elements()) * (quantized ? 1 + (kFloat / kBlock) : kFloat);
}

int64_t MostRowsOnARank(const v1::JobSpec& spec, const v1::Plan& plan) {
  const int64_t rows = std::max(plan.train().rows(), plan.validation().rows());
  return CeilDiv(std::min<int64_t>(spec.training().batch_size(), rows), spec.resources().ranks());
}

class Estimate {
 public:
  Estimate(const Model& model, const v1::JobSpec& spec, const v1::Plan& plan,
           const v1::Layout& layout)
      : model_(model),
        spec_(spec),
        buckets_(LayOutBuckets(model, spec.resources().ranks())),
        on_cpu_(layout.device() != "cuda"),
        resident_(layout.sharding() == "optimizer"),
        recompute_(layout.recompute_activations()),
        element_(Real(SizeOf(DTypeOfPrecision(spec.training().precision())))),
        widens_(on_cpu_ && element_ < kFloat),
        length_(plan.train().longest_row()) {
    const auto rows_of = [&](const v1::TokenSet& set) {
      const int64_t batch = std::min<int64_t>(spec.training().batch_size(), set.rows());
      return Real(
          std::min<int64_t>(layout.micro_batch_size(), CeilDiv(batch, spec.resources().ranks())));
    };
    tokens_ = rows_of(plan.train()) * length_;
    targets_ = rows_of(plan.train()) * plan.train().most_targets();
    validation_targets_ = rows_of(plan.validation()) * plan.validation().most_targets();
  }

  double Peak() const {
    const ModelConfig& c = model_.config;
    const double stream = tokens_ * Real(c.hidden) * element_;
    const double block = tokens_ * SavedPerToken();
    const double saved = (Real(c.layers) * (stream + (recompute_ ? 0 : block))) + WindowMasks();
    const double table = Real(model_.embedding().elements());
    const double table_gradient = model_.lora ? 0 : table;
    const double logits = Real(c.vocabulary) * kFloat;

    // The head's backward pass: first three copies of the logits, then the product.
    const int head = model_.head_unit();
    const double product = (widens_ ? kFloat * std::max(table, table_gradient) : 0) +
                           (table_gradient * element_) +
                           (targets_ * logits * (widens_ ? 1.5 : element_ / kFloat));
    const double in_head = Gathered(head) + (3 * targets_ * Real(c.hidden) * kFloat) +
                           std::max(3 * targets_ * logits, product);
    const double in_block =
        Gathered(1) + (recompute_ ? block : 0) +
        std::max(tokens_ * Real(c.intermediate) * 2 * element_, Trainable(1) * element_) +
        (widens_ ? kFloat * Real(c.intermediate) * (tokens_ + Real(c.hidden)) : 0);
    const double in_embedding = Gathered(0) + (table_gradient * (widens_ ? 6 : element_));
    const double evaluating = Gathered(head) + (2 * validation_targets_ * logits);
    return Lasting() +
           std::max({saved + stream + std::max({in_head, Reducing(head), in_block, Reducing(1)}),
                     in_embedding, Reducing(0), evaluating});
  }

  // The shards of weights, gradients and moments.
  double Resting() const {
    double bytes = 0;
    for (const BucketLayout& bucket : buckets_) {
      bytes += Real(bucket.shard_elements * SizeOf(bucket.type));
      if (bucket.trainable)
        bytes += kFloat * (Real(bucket.shard_elements) + (Real(bucket.full_elements) / kBlock));
    }
    for (const Parameter& parameter : model_.parameters) {
      if (parameter.trainable) bytes += MomentBytes(parameter, spec_) / spec_.resources().ranks();
    }
    return bytes;
  }

 private:
  // With `optimizer` sharding, whole weights and gradients too.
  double Lasting() const {
    double bytes = Resting() + (on_cpu_ ? 0 : kCudaWorkspaceBytes);
    for (const BucketLayout& bucket : buckets_) {
      if (resident_)
        bytes += Real(bucket.full_elements) * (element_ + (bucket.trainable ? kFloat : 0));
    }
    return bytes;
  }

  double StageElements(int stage, bool trainable_only) const {
    double elements = 0;
    for (const BucketLayout& bucket : buckets_) {
      if (StageUses(model_, stage, bucket.unit) && (bucket.trainable || !trainable_only)) {
        elements += Real(bucket.full_elements);
      }
    }
    return elements;
  }
  double Trainable(int stage) const { return StageElements(stage, true); }
  double Gathered(int stage) const {
    return resident_ ? 0 : StageElements(stage, false) * element_;
  }

  // A stage's gradients, their fp32 buffer, and on the CPU what the other ranks send.
  double Reducing(int stage) const {
    if (resident_) return Trainable(stage) * (widens_ ? element_ + kFloat : element_);
    const bool receives = on_cpu_ && spec_.resources().ranks() > 1;
    return Trainable(stage) * (kFloat + (receives ? kFloat : element_));
  }

  // Attention keeps a mask for each layer whose window is shorter than the rows.
  double WindowMasks() const {
    const int64_t layers = std::ranges::count_if(model_.config.windows, [&](int64_t window) {
      return window > 0 && Real(window) < length_;
    });
    return Real(recompute_ ? std::min<int64_t>(layers, 1) : layers) * length_ * length_ *
           (on_cpu_ ? kFloat : element_);
  }

  // What autograd keeps of one block for each token.
  double SavedPerToken() const {
    const ModelConfig& c = model_.config;
    const double hidden = Real(c.hidden);
    const double inner = Real(c.intermediate);
    const double queries = Real(c.heads * c.head_size);
    const double keys = Real(c.key_value_heads * c.head_size);
    const double attention_element = on_cpu_ ? kFloat : element_;
    const bool whole = !model_.lora;
    // Queries, keys and values for every head, and their result.
    double bytes = 4 * queries * attention_element;
    if (on_cpu_ && c.attention_dropout > 0) bytes += 3 * Real(c.heads) * length_ * kFloat;
    if (c.gpt2) {
      bytes += (hidden + inner) * element_;
      if (c.residual_dropout > 0) bytes += 2 * hidden * (on_cpu_ ? element_ : 1);
    } else {
      // A norm keeps its input in fp32, and its unweighted output if its weight is trained.
      const double normed = (2 * hidden) + (c.qk_norm ? queries + keys : 0);
      bytes += normed * (kFloat + (whole ? element_ : 0));
      if (element_ == kFloat) bytes -= hidden * kFloat;  // The block's input, counted apart.
      bytes += 3 * inner * element_;
    }
    return bytes + LinearInputsPerToken();
  }

  // A linear layer keeps its input only if it, or its adapter, is trained.
  double LinearInputsPerToken() const {
    std::map<std::string, double> inputs;
    double bytes = 0;
    for (const Parameter& parameter : model_.parameters) {
      const bool is_adapter = parameter.role == Parameter::Role::kLoraA;
      if (parameter.unit != 1 || !parameter.trainable ||
          (parameter.role != Parameter::Role::kLinear && !is_adapter)) {
        continue;
      }
      const double width = Real(parameter.shape[model_.config.gpt2 && !is_adapter ? 0 : 1]);
      if (is_adapter) bytes += Real(parameter.shape[0]) * element_;
      if (model_.lora && model_.lora->dropout > 0) {
        bytes += width * (element_ + (on_cpu_ ? element_ : 1));
        continue;
      }
      const auto is = [&](std::string_view part) {
        return parameter.name.find(part) != std::string::npos;
      };
      // Attention keeps its result already, unless it computed in another type.
      if ((is("o_proj") || is("attn.c_proj")) && !widens_) continue;
      std::string input = parameter.name;
      if (is("q_proj") || is("k_proj") || is("v_proj")) input = "attention";
      if (is("gate_proj") || is("up_proj")) input = "mlp";
      inputs[input] = width * element_;
    }
    for (const auto& [input, input_bytes] : inputs) bytes += input_bytes;
    return bytes;
  }

  const Model& model_;
  const v1::JobSpec& spec_;
  std::vector<BucketLayout> buckets_;
  bool on_cpu_;
  bool resident_;
  bool recompute_;
  // Bytes in an element of the compute type.
  double element_;
  // The CPU multiplies 16-bit matrices in fp32.
  bool widens_;
  double length_;
  double tokens_ = 0;
  double targets_ = 0;
  double validation_targets_ = 0;
};

}  // namespace

int64_t EstimatePeakBytes(const Model& model, const v1::JobSpec& spec, const v1::Plan& plan,
                          const v1::Layout& layout) {
  return static_cast<int64_t>(std::min(Estimate(model, spec, plan, layout).Peak(), 0x1p62));
}

int64_t CheckpointBytes(const Model& model, const v1::JobSpec& spec) {
  double bytes = 0;
  for (const Parameter& parameter : model.parameters) {
    if (!parameter.trainable) continue;
    bytes += (kFloat * Real(parameter.elements())) + MomentBytes(parameter, spec);
  }
  return static_cast<int64_t>(bytes);
}

int64_t MemoryBudget(const v1::JobSpec& spec, bool on_cuda, int64_t device_bytes) {
  // The rest is for CUDA's context, NCCL and fragmentation; or for the machine's other work.
  const int64_t usable = on_cuda ? device_bytes / 10 * 9 : device_bytes / 2;
  const int64_t limit = MemoryLimitBytes(spec);
  if (limit == 0) return usable;
  return on_cuda && usable > 0 ? std::min(limit, usable) : limit;
}

v1::Layout ChooseLayout(const Model& model, const v1::JobSpec& spec, const v1::Plan& plan,
                        const std::string& device, int64_t budget_bytes) {
  const v1::TrainingSpec& training = spec.training();
  v1::Layout layout;
  layout.set_device(device);
  layout.set_recompute_activations(training.recompute_activations());
  // On the CPU an fp16 step that no scale can help is redone in fp32, on half the rows at a time.
  const bool may_widen = device == "cpu" && training.precision() == "fp16";
  v1::JobSpec widened = spec;
  widened.mutable_training()->set_precision("fp32");
  const auto fits = [&](const v1::JobSpec& as, int64_t micro_batch) {
    layout.set_micro_batch_size(static_cast<int32_t>(micro_batch));
    return Estimate(model, as, plan, layout).Peak() * kMargin <= Real(budget_bytes);
  };
  const auto fits_with = [&](int micro_batch) {
    return fits(spec, micro_batch) && (!may_widen || fits(widened, CeilDiv(micro_batch, 2)));
  };

  int fitting = training.has_micro_batch_size() ? training.micro_batch_size() : 1;
  layout.set_sharding(training.sharding() == "auto" ? "optimizer" : training.sharding());
  if (training.sharding() == "auto" && !fits_with(fitting)) layout.set_sharding("full");
  if (!training.has_micro_batch_size()) {
    for (int too_large = static_cast<int>(MostRowsOnARank(spec, plan)) + 1;
         too_large - fitting > 1;) {
      const int middle = (fitting + too_large) / 2;
      (fits_with(middle) ? fitting : too_large) = middle;
    }
  }
  layout.set_micro_batch_size(fitting);
  return layout;
}

v1::Sizing SizeUp(const Model& model, const v1::JobSpec& spec, const v1::Plan& plan,
                  const v1::Layout& layout) {
  const auto rows_on_a_rank = [&](const v1::TokenSet& set, int64_t micro_batch) {
    const int64_t batch = std::min<int64_t>(spec.training().batch_size(), set.rows());
    return static_cast<int32_t>(std::min(micro_batch, CeilDiv(batch, spec.resources().ranks())));
  };
  // Evaluation has a micro-batch of its own to shrink.
  v1::Plan training = plan;
  training.clear_validation();
  const auto rung = [&](const v1::Layout& each) {
    v1::Sizing::Rung made;
    *made.mutable_layout() = each;
    made.set_bytes(EstimatePeakBytes(model, spec, training, each));
    return made;
  };
  v1::Sizing sizing;
  *sizing.mutable_present() = rung(layout);
  sizing.set_resting_bytes(static_cast<int64_t>(Estimate(model, spec, training, layout).Resting()));
  sizing.set_evaluation_rows(rows_on_a_rank(plan.validation(), EvaluationMicroBatch(layout)));
  for (const bool shard : {false, true}) {
    for (const bool recompute : {false, true}) {
      if ((shard && layout.sharding() == "full") || (recompute && layout.recompute_activations()))
        continue;
      v1::Layout smaller = layout;
      if (shard) smaller.set_sharding("full");
      if (recompute) smaller.set_recompute_activations(true);
      if (shard || recompute) *sizing.add_rungs() = rung(smaller);
      for (int32_t rows = rows_on_a_rank(plan.train(), layout.micro_batch_size()); rows > 1;) {
        smaller.set_micro_batch_size(rows = (rows + 1) / 2);
        *sizing.add_rungs() = rung(smaller);
      }
    }
  }
  return sizing;
}

}  // namespace ballast
