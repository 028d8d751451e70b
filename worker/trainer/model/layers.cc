#include "worker/trainer/model/layers.h"

#include "worker/trainer/kernels/choices.h"
#include "worker/trainer/model/projection.h"

namespace ballast {
namespace {

template <typename Step>
void Note(Tape* tape, Step step, bool recomputes = false) {
  if (tape != nullptr) tape->Add(std::move(step), recomputes);
}

// A layer without weights, which autograd differentiates.
template <typename Function>
at::Tensor Automatic(Tape* tape, const at::Tensor& x, const Function& function) {
  const at::Tensor leaf = x.detach().requires_grad_(tape != nullptr);
  const at::Tensor y = function(leaf);
  Note(tape, [leaf, y](Flow& flow) {
    flow.gradient = torch::autograd::grad({y}, {leaf}, {flow.gradient}).front();
  });
  return y.detach();
}

at::Tensor Activated(const at::Tensor& x, Activation activation) {
  if (activation == Activation::kSilu) return at::silu(x);
  if (activation == Activation::kRelu) return at::relu(x);
  return at::gelu(x, activation == Activation::kGeluTanh ? "tanh" : "none");
}

at::Tensor LayerNorm(Tape* tape, const at::Tensor& x, Weight* weight, Weight* bias,
                     double epsilon) {
  const auto found = at::native_layer_norm(x, x.size(1), weight->value, bias->value, epsilon);
  Note(tape, [=, mean = std::get<1>(found), inverse = std::get<2>(found)](Flow& flow) {
    const auto [of_x, of_weight, of_bias] =
        at::native_layer_norm_backward(flow.gradient, x, x.size(1), mean, inverse, weight->value,
                                       bias->value, {true, weight->trainable, bias->trainable});
    weight->AddToGradient(of_weight);
    bias->AddToGradient(of_bias);
    flow.stream = flow.gradient = flow.stream.defined() ? of_x.add_(flow.stream) : of_x;
  });
  return std::get<0>(found);
}

}  // namespace

at::Tensor Layers::Embed(const std::string& module, const at::Tensor& ids,
                         int64_t padding_id) const {
  Weight* weight = weights.at(module + ".weight");
  at::Tensor x = weight->value.index_select(0, ids);
  const auto less_padding = [=](const at::Tensor& rows) {
    return padding_id >= 0 ? rows.masked_fill(ids.eq(padding_id).unsqueeze(1), 0) : rows;
  };
  const auto scatter = [=](Weight& table, int64_t dimension, const at::Tensor& gradient) {
    const at::Tensor rows = less_padding(gradient.to(at::kFloat));
    if (!table.NoteWrite()) table.gradient.zero_();
    table.gradient.index_add_(dimension, ids, dimension == 0 ? rows : rows.t());
  };
  if (weight->trainable) Note(tape, [=](const Flow& flow) { scatter(*weight, 0, flow.gradient); });
  if (Weight* down = FindWeight(weights, module + kEmbeddingA)) {
    Weight* up = weights.at(module + kEmbeddingB);
    const double scale = model.lora->scale();
    const at::Tensor narrow = down->value.t().index_select(0, ids);
    kernels.Multiply(x, narrow, up->value.t(), {.adds = true, .factor = scale});
    // This unit's weights are not gathered again for its backward pass.
    Note(tape, [=, with = &kernels, up_value = up->value](const Flow& flow) {
      with->Multiply(up->gradient, flow.gradient.t(), narrow,
                     {.adds = up->NoteWrite(), .factor = scale});
      scatter(*down, 1, with->Product(flow.gradient, up_value, scale));
    });
  }
  if (Weight* rows = FindWeight(weights, module + kTokenRows)) {
    const at::Tensor matches = ids.unsqueeze(1).eq(trained_tokens);
    const at::Tensor picks = matches.to(x.scalar_type());
    x = at::where(matches.any(1, /*keepdim=*/true), kernels.Product(picks, rows->value), x);
    Note(tape, [=, with = &kernels](const Flow& flow) {
      with->Multiply(rows->gradient, less_padding(picks).t(), flow.gradient,
                     {.adds = rows->NoteWrite()});
    });
  }
  return x;
}

at::Tensor Layers::Norm(const std::string& module, const at::Tensor& x,
                        const at::Tensor& stream) const {
  Weight* weight = weights.at(module + ".weight");
  const double epsilon = model.config.norm_epsilon;
  if (model.config.gpt2) {
    return LayerNorm(tape, stream.defined() ? x.add_(stream) : x, weight,
                     weights.at(module + ".bias"), epsilon);
  }
  Note(
      tape,
      [=, with = &kernels](Flow& flow) {
        const auto [of_x, of_weight, result] =
            with->RmsNormBackward(flow.gradient, x, flow.stream, weight->value, epsilon);
        flow.Finish(result);
        weight->AddToGradient(of_weight);
        flow.stream = flow.gradient = of_x;
      },
      /*recomputes=*/true);
  return kernels.RmsNorm(x, stream, weight->value, epsilon);
}

at::Tensor Layers::Project(const std::vector<std::string>& modules, const at::Tensor& x) const {
  const auto projection = std::make_shared<Projection>(model, weights, kernels, modules);
  at::Tensor y = projection->Forward(x, drops);
  if (tape == nullptr) return y;
  const bool recomputed = tape->last_recomputes();
  Note(tape, [projection, recomputed,
              kept = projection->NeedsInput() && !recomputed ? x : at::Tensor()](Flow& flow) {
    flow.unfinished = std::bind_front(&Projection::WriteGradients, projection, flow.gradient);
    flow.gradient = projection->Backward(flow.gradient);
    if (!recomputed) flow.Finish(kept);
  });
  return y;
}

at::Tensor Layers::Drop(const at::Tensor& x, double share) const {
  if (!drops || share == 0) return x;
  const auto found = at::native_dropout(x, share, true);
  Note(tape, [share, mask = std::get<1>(found)](Flow& flow) {
    flow.gradient = at::native_dropout_backward(flow.gradient, mask, 1 / (1 - share));
  });
  return std::get<0>(found);
}

at::Tensor Layers::Activate(const at::Tensor& x) const {
  return Automatic(tape, x,
                   [&](const at::Tensor& in) { return Activated(in, model.config.activation); });
}

at::Tensor Layers::Gate(const at::Tensor& joined) const {
  if (model.config.activation != Activation::kSilu) {
    return Automatic(tape, joined, [&](const at::Tensor& in) {
      const std::vector<at::Tensor> halves = in.chunk(2, 1);
      return Activated(halves[0], model.config.activation) * halves[1];
    });
  }
  Note(
      tape,
      [joined, with = &kernels](Flow& flow) {
        flow.Finish(with->SwiGluBackward(flow.gradient, joined));
        flow.gradient = joined;
      },
      /*recomputes=*/true);
  return kernels.SwiGlu(joined);
}

void Layers::NormHeads(const std::string& module, const at::Tensor& joined, int64_t first_head,
                       int64_t heads) const {
  Weight* weight = weights.at(module + ".weight");
  const double epsilon = model.config.norm_epsilon;
  const int64_t size = model.config.head_size;
  const auto ours = [=](const at::Tensor& all) {
    return all.narrow(1, first_head * size, heads * size);
  };
  const auto by_head = [=](const at::Tensor& all) {
    return ours(all).clone(at::MemoryFormat::Contiguous).view({-1, size});
  };
  const at::Tensor x = by_head(joined);
  ours(joined).copy_(kernels.RmsNorm(x, {}, weight->value, epsilon).view({-1, heads * size}));
  Note(tape, [=, with = &kernels](const Flow& flow) {
    const auto [of_x, of_weight, result] =
        with->RmsNormBackward(by_head(flow.gradient), x, {}, weight->value, epsilon);
    weight->AddToGradient(of_weight);
    ours(flow.gradient).copy_(of_x.view({-1, heads * size}));
  });
}

void Layers::Rotate(const at::Tensor& joined, const Angles& angles) const {
  const ModelConfig& c = model.config;
  const int64_t width = (c.heads + c.key_value_heads) * c.head_size;
  kernels.Rotate(joined.narrow(1, 0, width), angles.cos, angles.sin, 1);
  Note(tape, [=, with = &kernels](const Flow& flow) {
    with->Rotate(flow.gradient.narrow(1, 0, width), angles.cos, angles.sin, -1);
  });
}

at::Tensor Layers::Attend(const at::Tensor& joined, const RowBounds& rows,
                          AttentionOptions options) const {
  options.differentiates = tape != nullptr;
  if (!drops) options.dropout = 0;
  Attention attention(options);
  at::Tensor y = attention.Forward(joined, rows);
  Note(tape,
       [done = std::move(attention)](Flow& flow) { flow.gradient = done.Backward(flow.gradient); });
  return y;
}

at::Tensor Layers::Select(const at::Tensor& x, const at::Tensor& places) const {
  Note(tape, [places, tokens = x.size(0)](Flow& flow) {
    flow.gradient = at::zeros({tokens, flow.gradient.size(1)}, flow.gradient.options())
                        .index_copy_(0, places, flow.gradient);
  });
  return x.index_select(0, places);
}

at::Tensor Layers::Loss(const at::Tensor& x, const at::Tensor& targets,
                        std::optional<double> factor) const {
  Weight* rows = FindWeight(weights, absl::StrCat(kHead, kTokenRows));
  const int64_t chunk = HeadChunk(x.is_cpu(), model.config.vocabulary);
  at::Tensor sum = at::zeros({}, x.options().dtype(at::kFloat));
  for (int64_t begin = 0; begin < x.size(0); begin += chunk) {
    const at::Tensor some = x.slice(0, begin, begin + chunk);
    Projection head(model, weights, kernels, {kHead});
    const at::Tensor logits = head.Forward(some, drops);
    if (rows != nullptr)
      logits.index_copy_(1, trained_tokens, kernels.Product(some, rows->value.t()));
    sum.add_(kernels.CrossEntropy(logits, targets.slice(0, begin, begin + chunk), factor).sum());
    if (!factor) continue;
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
  Note(tape, [x](Flow& flow) { flow.gradient = x; });
  return sum;
}

}  // namespace ballast
