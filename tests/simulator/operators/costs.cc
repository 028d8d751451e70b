#include "tests/simulator/operators/costs.h"

#include <algorithm>

#include "tests/simulator/operators/attention.h"
#include "tests/simulator/operators/values.h"

namespace ballast::simulator {
namespace {

// Calls `visit(tensor, reads, writes)` for each tensor on a card.
template <typename Visit>
void VisitTensors(const Call& call, const Visit& visit) {
  const auto each = [&](const c10::IValue& value, bool reads, bool writes) {
    for (const at::Tensor& tensor : TensorsIn(value)) {
      if (tensor.is_cuda() && tensor.numel() > 0) visit(tensor, reads, writes);
    }
  };
  const bool overwrites =
      call.IsAny({"copy_", "fill_", "zero_", "normal_", "uniform_", "_foreach_copy_"});
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const bool is_out = call.op.schema().arguments()[i].is_out() || (overwrites && i == 0);
    each(call.arguments[i], !is_out, call.Changes(i));
  }
  for (size_t i = 0; i < call.results.size(); ++i) {
    if (!call.IsArgument(i)) each(call.results[i], false, true);
  }
}

// A dimension that was expanded is read once.
int64_t DistinctElements(const at::Tensor& tensor) {
  int64_t elements = 1;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) != 0) elements *= tensor.size(dim);
  }
  return elements;
}

// Those that index into a table touch only as much of it as they take or put.
int64_t MostElementsTouched(const Call& call) {
  if (call.IsAny({"index_select", "index", "gather"})) return call.result(0).numel();
  if (call.IsAny({"index_add_", "index_copy_"})) return call.tensor("source").numel();
  if (call.IsAny({"_index_put_impl_"})) return call.tensor("values").numel();
  if (call.IsAny({"scatter_", "scatter_add_"})) return call.tensor("index").numel();
  if (call.IsAny({"nll_loss_forward", "nll_loss_backward"})) return call.tensor("target").numel();
  return INT64_MAX;
}

}  // namespace

Use UseOf(const at::Tensor& tensor, bool writes) {
  int64_t last = 0;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  return {tensor.const_data_ptr(), static_cast<size_t>((last + 1) * tensor.element_size()), writes};
}

std::vector<Use> UsesOf(const Call& call) {
  std::vector<Use> uses;
  VisitTensors(call, [&](const at::Tensor& tensor, bool /*reads*/, bool writes) {
    uses.push_back(UseOf(tensor, writes));
  });
  return uses;
}

Cost CostOf(const Call& call, int launches) {
  Cost cost{.launches = launches};
  const int64_t most = MostElementsTouched(call);
  VisitTensors(call, [&](const at::Tensor& tensor, bool reads, bool writes) {
    const int64_t bytes = std::min(DistinctElements(tensor), most) * tensor.element_size();
    cost.bytes += static_cast<double>((reads ? bytes : 0) + (writes ? bytes : 0));
  });
  if (IsMatmul(call)) {
    const at::Tensor left = FactorsOf(call)[0];
    cost.kind = Cost::Kind::kMatmul;
    cost.flops = 2 * static_cast<double>(call.result(0).numel() * left.size(-1));
    cost.in_16_bits = left.element_size() == 2;
  } else if (IsAttention(call)) {
    cost.kind = Cost::Kind::kAttention;
    cost.flops = AttentionFlops(call);
    cost.in_16_bits = call.tensor("query").element_size() == 2;
  }
  // These add with atomics, unless LibTorch is told otherwise.
  cost.unordered = !at::globalContext().deterministicAlgorithms() &&
                   call.IsAny({"index_add_", "index_add", "scatter_add_", "scatter_add",
                               "_flash_attention_backward", "_efficient_attention_backward"});
  return cost;
}

}  // namespace ballast::simulator
