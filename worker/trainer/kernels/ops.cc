#include "worker/trainer/kernels/ops.h"

namespace ballast {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

bool Widens(const at::Tensor& x) { return x.is_cpu() && x.scalar_type() != at::kFloat; }

at::Tensor WidenedProduct(const at::Tensor& a, const at::Tensor& b) {
  // Two statements, so that the widened factors are freed before the cast.
  const at::Tensor product = at::mm(a.to(at::kFloat), b.to(at::kFloat));
  return product.to(a.scalar_type());
}

// Plain casts would make autograd keep an fp32 copy of every weight, and undo sharding.
struct WidenedLinear : torch::autograd::Function<WidenedLinear> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight,
                            bool trains_weight) {
    context->save_for_backward({trains_weight ? x : at::Tensor(), weight});
    return WidenedProduct(x, weight.t());
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    variable_list result(3);
    if (context->needs_input_grad(0)) result[0] = WidenedProduct(gradients[0], saved[1]);
    if (saved[0].defined()) result[1] = WidenedProduct(gradients[0].t(), saved[0]);
    return result;
  }
};

// The CPU's own backward pass sums in 16 bits, where a frequent token's gradient stalls.
struct WidenedEmbedding : torch::autograd::Function<WidenedEmbedding> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& table,
                            const at::Tensor& ids, int64_t padding_id) {
    context->save_for_backward({ids});
    context->saved_data["rows"] = table.size(0);
    context->saved_data["padding_id"] = padding_id;
    return at::embedding(table, ids);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const at::Tensor sums = at::embedding_dense_backward(
        gradients[0].to(at::kFloat), context->get_saved_variables()[0],
        context->saved_data["rows"].toInt(), context->saved_data["padding_id"].toInt(), false);
    return {sums.to(gradients[0].scalar_type()), at::Tensor(), at::Tensor()};
  }
};

}  // namespace

at::Tensor Linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  if (!Widens(x)) return at::linear(x, weight, bias);
  const at::Tensor product = WidenedLinear::apply(x.flatten(0, -2), weight, weight.requires_grad())
                                 .unflatten(0, x.sizes().slice(0, x.dim() - 1));
  return bias.defined() ? product + bias : product;
}

at::Tensor Embed(const at::Tensor& table, const at::Tensor& ids, int64_t padding_id) {
  return Widens(table) ? WidenedEmbedding::apply(table, ids, padding_id)
                       : at::embedding(table, ids, padding_id);
}

at::Tensor RmsNorm(const at::Tensor& x, const at::Tensor& weight, double epsilon) {
  const at::Tensor wide = x.to(at::kFloat);
  return weight * (wide * at::rsqrt(wide.square().mean(-1, true) + epsilon)).to(x.scalar_type());
}

at::Tensor Attend(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                  const AttentionOptions& options) {
  const int64_t length = queries.size(1);
  const auto by_head = [&](at::Tensor x) {
    if (Widens(x)) x = x.to(at::kFloat);
    // Only some of LibTorch's fast kernels take grouped heads; all take repeated ones.
    const int64_t group = queries.size(2) / x.size(2);
    return x.unsqueeze(3).expand({-1, -1, -1, group, -1}).flatten(2, 3).transpose(1, 2);
  };
  std::optional<at::Tensor> visible;
  if (options.window > 0 && options.window < length) {
    visible = at::ones({length, length}, queries.options().dtype(at::kBool))
                  .tril()
                  .triu(1 - options.window);
  }
  return at::scaled_dot_product_attention(by_head(queries), by_head(keys), by_head(values), visible,
                                          options.dropout, /*is_causal=*/!visible, options.scale)
      .transpose(1, 2)
      .flatten(2)
      .to(queries.scalar_type());
}

}  // namespace ballast
