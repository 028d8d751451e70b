#include "worker/trainer/model/layers.h"

#include <algorithm>

#include "worker/trainer/kernels/choices.h"
#include "worker/trainer/model/projection.h"

namespace ballast {
namespace {

at::Tensor Activated(const at::Tensor& x, Activation activation) {
  if (activation == Activation::kSilu) return at::silu(x);
  if (activation == Activation::kRelu) return at::relu(x);
  return at::gelu(x, activation == Activation::kGeluTanh ? "tanh" : "none");
}

// Each operator() computes one node from `x`, its first input, and records its backward pass.
// Those steps outlive this object, so they capture no member.
class UnitRunner : LayerContext {
 public:
  UnitRunner(const LayerContext& context, const Unit& unit, Tape* tape)
      : LayerContext(context), unit_(unit), tape_(tape) {}

  at::Tensor Run(const at::Tensor& input) {
    std::vector<at::Tensor> values(unit_.nodes.size());
    for (index_ = 0; index_ < std::ssize(values); ++index_) {
      const std::vector<Value>& inputs = node().inputs;
      at::Tensor x = inputs.empty() ? input : values[inputs[0]];
      if (inputs.size() > 1) addend_ = values[inputs[1]];
      for (const Value each : inputs) {
        if (unit_.nodes[each].last_use == index_ && each != unit_.output) values[each].reset();
      }
      at::Tensor y = unit_.BeginsMlp(index_) && x.size(0) > pass.mlp_chunk
                         ? RunMlpInChunks(x)
                         : std::visit([&](const auto& op) { return (*this)(op, x); }, node().op);
      values[index_] = std::move(y);
    }
    return values[unit_.output];
  }

 private:
  const Node& node() const { return unit_.nodes[index_]; }
  bool drops() const { return pass.loss_factor.has_value(); }

  template <typename Step>
  void Record(Step step, size_t input = 0) const {
    const std::vector<Value>& inputs = node().inputs;
    if (tape_ != nullptr) tape_->Add(index_, inputs.empty() ? 0 : inputs[input], std::move(step));
  }

  // For a layer without weights, which autograd differentiates.
  template <typename Function>
  at::Tensor WithAutograd(const at::Tensor& x, const Function& function) const {
    const at::Tensor leaf = x.detach().requires_grad_(tape_ != nullptr);
    const at::Tensor y = function(leaf);
    Record([leaf, y](const Adjoint& result, Adjoint& input) {
      input.Accumulate(std::move(torch::autograd::grad({y}, {leaf}, {result.gradient}).front()));
    });
    return y.detach();
  }

  // Moves on to the MLP's last node. Only its input is kept, and each chunk runs again for its own
  // backward pass.
  at::Tensor RunMlpInChunks(const at::Tensor& x) {
    const Value input = node().inputs[0];
    Unit mlp{.name = {}, .nodes = {{.op = op::Input{}, .inputs = {}, .last_use = 1}}, .output = 3};
    for (Value index = 1; index <= mlp.output; ++index) {
      Node& copy = mlp.nodes.emplace_back(unit_.nodes[index_ + index - 1]);
      copy.inputs = {index - 1};
      copy.last_use = index + 1;
    }
    index_ += 2;
    const auto each_chunk = [context = LayerContext(*this), x](const at::Tensor& out,
                                                               const auto& run) {
      const int64_t size = context.pass.mlp_chunk;
      for (int64_t begin = 0; begin < x.size(0); begin += size) {
        const auto ours = [&](const at::Tensor& all) { return all.slice(0, begin, begin + size); };
        context.seed_dropout(1 + begin);
        ours(out).copy_(run(context, ours(x), ours));
      }
    };
    at::Tensor y = at::zeros({x.size(0), node().width}, x.options());
    // With a tape this is a recomputation, which has no use for the block's own result.
    const auto ignores_its_input = [](const Node& later) {
      return later.Is<op::Add, op::Dropout, op::Scale>();
    };
    if (tape_ == nullptr ||
        !std::all_of(unit_.nodes.begin() + index_ + 1, unit_.nodes.end(), ignores_its_input)) {
      each_chunk(y, [&](const LayerContext& context, const at::Tensor& some, const auto&) {
        return RunUnit(context, mlp, some, nullptr);
      });
    }
    seed_dropout(1 + x.size(0));
    if (tape_ == nullptr) return y;
    tape_->Add(index_, input, [=](const Adjoint& result, Adjoint& adjoint) {
      at::Tensor of_x = at::empty_like(x);
      each_chunk(of_x, [&](const LayerContext& context, const at::Tensor& some, const auto& ours) {
        Tape tape;
        RunUnit(context, mlp, some, &tape);
        return tape.Unwind(mlp, ours(result.gradient));
      });
      adjoint.Accumulate(std::move(of_x));
    });
    return y;
  }

  at::Tensor operator()(const op::Input&, const at::Tensor& x) const { return x; }

  at::Tensor operator()(const op::Embedding& op, const at::Tensor&) const {
    Weight* weight = weights.at(op.module + ".weight");
    const at::Tensor& ids = op.by_position ? pass.batch.positions : pass.batch.ids;
    at::Tensor x = weight->value.index_select(0, ids);
    const auto less_padding = [ids, id = op.padding_id](const at::Tensor& rows) {
      return id >= 0 ? rows.masked_fill(ids.eq(id).unsqueeze(1), 0) : rows;
    };
    const auto scatter = [=](Weight& table, int64_t dimension, const at::Tensor& gradient) {
      const at::Tensor rows = less_padding(gradient.to(at::kFloat));
      if (!table.NoteWrite()) table.gradient.zero_();
      table.gradient.index_add_(dimension, ids, dimension == 0 ? rows : rows.t());
    };
    if (weight->trainable()) {
      Record([=](const Adjoint& result, Adjoint&) { scatter(*weight, 0, result.gradient); });
    }
    if (Weight* down = FindWeight(weights, op.module + kEmbeddingA)) {
      Weight* up = weights.at(op.module + kEmbeddingB);
      const double scale = down->scale();
      const at::Tensor narrow = down->value.t().index_select(0, ids);
      kernels.Multiply(x, narrow, up->value.t(), {.adds = true, .factor = scale});
      // This unit's weights are not gathered again for its backward pass.
      Record([=, with = &kernels, up_value = up->value](const Adjoint& result, Adjoint&) {
        with->Multiply(up->gradient, result.gradient.t(), narrow,
                       {.adds = up->NoteWrite(), .factor = scale});
        scatter(*down, 1, with->Matmul(result.gradient, up_value, scale));
      });
    }
    if (Weight* rows = FindWeight(weights, op.module + kTokenRows)) {
      const at::Tensor matches = ids.unsqueeze(1).eq(trained_tokens);
      const at::Tensor picks = matches.to(x.scalar_type());
      x = at::where(matches.any(1, /*keepdim=*/true), kernels.Matmul(picks, rows->value), x);
      Record([=, with = &kernels](const Adjoint& result, Adjoint&) {
        with->Multiply(rows->gradient, less_padding(picks).t(), result.gradient,
                       {.adds = rows->NoteWrite()});
      });
    }
    return x;
  }

  at::Tensor operator()(const op::Linear& op, const at::Tensor& x) const {
    const auto projection = std::make_shared<Projection>(model, weights, kernels, op);
    at::Tensor y = projection->Forward(x, drops());
    const bool recomputed = unit_.nodes[node().inputs[0]].recomputes();
    const at::Tensor kept = projection->NeedsInput() && !recomputed ? x : at::Tensor();
    Record([projection, recomputed, kept](const Adjoint& result, Adjoint& input) {
      input.Accumulate(projection->Backward(result.gradient));
      if (!recomputed) return projection->WriteGradients(result.gradient, kept);
      input.deferred.emplace_back(
          std::bind_front(&Projection::WriteGradients, projection, result.gradient));
    });
    return y;
  }

  at::Tensor operator()(const op::RmsNorm& op, const at::Tensor& x) {
    Weight* weight = weights.at(op.module + ".weight");
    Record([=, options = op.options, with = &kernels](Adjoint& result, Adjoint& input) {
      const auto [of_x, of_weight, again] = with->RmsNormBackward(
          TakeWritable(result.gradient), x, input.gradient, weight->value, options);
      result.RunDeferred(again);
      weight->AddToGradient(of_weight);
      input.gradient = of_x;
    });
    return kernels.RmsNorm(x, std::exchange(addend_, {}), weight->value, op.options);
  }

  at::Tensor operator()(const op::LayerNorm& op, const at::Tensor& x) const {
    Weight* weight = weights.at(op.module + ".weight");
    Weight* bias = weights.at(op.module + ".bias");
    const auto found = at::native_layer_norm(x, x.size(1), weight->value, bias->value, op.epsilon);
    Record([=, mean = std::get<1>(found), inverse = std::get<2>(found)](const Adjoint& result,
                                                                        Adjoint& input) {
      auto [of_x, of_weight, of_bias] = at::native_layer_norm_backward(
          result.gradient, x, x.size(1), mean, inverse, weight->value, bias->value,
          {true, weight->trainable(), bias->trainable()});
      weight->AddToGradient(of_weight);
      bias->AddToGradient(of_bias);
      input.Accumulate(std::move(of_x));
    });
    return std::get<0>(found);
  }

  at::Tensor operator()(const op::GroupRmsNorm& op, at::Tensor& x) const {
    Weight* weight = weights.at(op.module + ".weight");
    const auto ours = [&op](const at::Tensor& all) {
      return all.narrow(1, op.first_column, op.groups * op.size);
    };
    const auto by_group = [&op, ours](const at::Tensor& all) {
      return ours(all).clone(at::MemoryFormat::Contiguous).view({-1, op.size});
    };
    at::Tensor y = TakeWritable(x);
    const at::Tensor groups = by_group(y);
    ours(y).copy_(kernels.RmsNorm(groups, {}, weight->value, op.options).view({y.size(0), -1}));
    Record([=, &op, with = &kernels](Adjoint& result, Adjoint& input) {
      at::Tensor gradient = TakeWritable(result.gradient);
      const auto [of_groups, of_weight, again] =
          with->RmsNormBackward(by_group(gradient), groups, {}, weight->value, op.options);
      weight->AddToGradient(of_weight);
      ours(gradient).copy_(of_groups.view({gradient.size(0), -1}));
      input.Accumulate(std::move(gradient));
    });
    return y;
  }

  at::Tensor operator()(const op::Rotate& op, at::Tensor& x) const {
    const auto rotate = [heads = op.heads, angles = pass.angles[op.rope], with = &kernels](
                            at::Tensor& joined, int direction) {
      at::Tensor y = TakeWritable(joined);
      const at::Tensor both = y.narrow(1, 0, heads.query_width() + heads.key_width());
      const int64_t rotated = 2 * angles.cos.size(1);
      if (rotated == heads.size) {
        with->Rotate(both, angles.cos, angles.sin, direction);
        return y;
      }
      const at::Tensor part = both.unflatten(1, {-1, heads.size}).narrow(2, 0, rotated);
      const at::Tensor packed = part.clone(at::MemoryFormat::Contiguous);
      with->Rotate(packed.flatten(1), angles.cos, angles.sin, direction);
      part.copy_(packed);
      return y;
    };
    Record([=](Adjoint& result, Adjoint& input) { input.Accumulate(rotate(result.gradient, -1)); });
    return rotate(x, 1);
  }

  at::Tensor operator()(const op::Attention& op, const at::Tensor& x) const {
    Attention attention({.heads = op.heads.queries,
                         .key_value_heads = op.heads.key_values,
                         .scale = op.scale,
                         .window = op.window,
                         .dropout = drops() ? op.dropout : 0,
                         .has_cuda_flash = has_cuda_flash,
                         .differentiates = tape_ != nullptr});
    at::Tensor y = attention.Forward(x, pass.batch.rows);
    Record([done = std::move(attention)](const Adjoint& result, Adjoint& input) {
      input.Accumulate(done.Backward(result.gradient));
    });
    return y;
  }

  at::Tensor operator()(const op::Activate& op, const at::Tensor& x) const {
    return WithAutograd(x, [&](const at::Tensor& in) { return Activated(in, op.activation); });
  }

  at::Tensor operator()(const op::Gate& op, const at::Tensor& x) const {
    if (!node().recomputes()) {
      return WithAutograd(x, [&](const at::Tensor& in) {
        const std::vector<at::Tensor> halves = in.chunk(2, 1);
        return Activated(halves[0], op.activation) * halves[1];
      });
    }
    Record([kept = at::Tensor(x), with = &kernels](Adjoint& result, Adjoint& input) mutable {
      at::Tensor joined = TakeWritable(kept);
      result.RunDeferred(with->SwiGluBackward(TakeWritable(result.gradient), joined));
      input.Accumulate(std::move(joined));
    });
    return kernels.SwiGlu(x);
  }

  at::Tensor operator()(const op::Dropout& op, const at::Tensor& x) const {
    if (!drops()) return x;
    const auto found = at::native_dropout(x, op.probability, true);
    Record([op, mask = std::get<1>(found)](const Adjoint& result, Adjoint& input) {
      input.Accumulate(
          at::native_dropout_backward(result.gradient, mask, 1 / (1 - op.probability)));
    });
    return std::get<0>(found);
  }

  at::Tensor operator()(const op::Scale& op, at::Tensor& x) const {
    Record([op](Adjoint& result, Adjoint& input) {
      input.Accumulate(TakeWritable(result.gradient).mul_(op.factor));
    });
    return TakeWritable(x).mul_(op.factor);
  }

  at::Tensor operator()(const op::Add&, at::Tensor& x) {
    for (const size_t input : {0, 1}) {
      Record([](const Adjoint& result, Adjoint& each) { each.Accumulate(result.gradient); }, input);
    }
    // An RMSNorm that follows at once does the addition, in the same pass over memory.
    const Node* next = index_ + 1 < std::ssize(unit_.nodes) ? &unit_.nodes[index_ + 1] : nullptr;
    const bool fused = next != nullptr && std::holds_alternative<op::RmsNorm>(next->op) &&
                       next->inputs[0] == index_;
    return fused ? TakeWritable(x) : TakeWritable(x).add_(std::exchange(addend_, {}));
  }

  at::Tensor operator()(const op::SelectTargets&, const at::Tensor& x) const {
    Record([places = pass.batch.places, tokens = x.size(0)](const Adjoint& result, Adjoint& input) {
      input.Accumulate(at::zeros({tokens, result.gradient.size(1)}, result.gradient.options())
                           .index_copy_(0, places, result.gradient));
    });
    return x.index_select(0, pass.batch.places);
  }

  at::Tensor operator()(const op::Loss&, at::Tensor& hidden) const {
    const at::Tensor x = TakeWritable(hidden);
    Weight* rows = FindWeight(weights, absl::StrCat(kHead, kTokenRows));
    const int64_t chunk =
        HeadChunk(x.is_cpu(), model.config.vocabulary, weights.at(kHeadWeight)->trainable());
    at::Tensor sum = at::zeros({}, x.options().dtype(at::kFloat));
    for (int64_t begin = 0; begin < x.size(0); begin += chunk) {
      const at::Tensor some = x.slice(0, begin, begin + chunk);
      Projection head(model, weights, kernels, {.modules = {kHead}});
      const at::Tensor logits = head.Forward(some, drops());
      if (rows != nullptr) {
        logits.index_copy_(1, trained_tokens, kernels.Matmul(some, rows->value.t()));
      }
      const at::Tensor targets = pass.batch.targets.slice(0, begin, begin + chunk);
      if (!pass.loss_factor) note_logits(logits);
      sum.add_(kernels.CrossEntropy(logits, targets, pass.loss_factor).sum());
      if (!pass.loss_factor) continue;
      // The logits are their own gradient now.
      at::Tensor of_rows;
      if (rows != nullptr) {
        of_rows = logits.index_select(1, trained_tokens);
        logits.index_fill_(1, trained_tokens, 0);
        kernels.Multiply(rows->gradient, of_rows.t(), some, {.adds = rows->NoteWrite()});
      }
      const at::Tensor of_some = head.Backward(logits);
      head.WriteGradients(logits, some);
      if (rows != nullptr) kernels.Multiply(of_some, of_rows, rows->value, {.adds = true});
      // Nothing else needs these rows, so their gradient takes their place.
      some.copy_(of_some);
    }
    Record([x](const Adjoint&, Adjoint& input) { input.Accumulate(x); });
    return sum;
  }

  const Unit& unit_;
  Tape* tape_;
  Value index_ = 0;
  // The second input of an Add, until it has been added.
  at::Tensor addend_;
};

}  // namespace

at::Tensor RunUnit(const LayerContext& context, const Unit& unit, const at::Tensor& x, Tape* tape) {
  return UnitRunner(context, unit, tape).Run(x);
}

}  // namespace ballast
