#include "tests/simulator/operators/attention.h"

#include <ATen/CPUGeneratorImpl.h>

#include <cmath>

#include "tests/simulator/runtime/machine.h"

namespace ballast::simulator {
namespace {

bool IsFlash(const Call& call) { return call.name().starts_with("_flash"); }
bool IsBackward(const Call& call) { return call.name().ends_with("backward"); }

bool IsCausal(const Call& call) {
  return IsFlash(call) ? call["is_causal"].toBool() : call["custom_mask_type"].toInt() != 0;
}

// One row of a batch, or of rows that lie end to end.
struct Row {
  int64_t index;
  // -1 in a batch.
  int64_t start;
  int64_t length;

  // Its part of a tensor like the queries, as [heads, tokens, size].
  at::Tensor Of(const at::Tensor& all) const {
    return (start < 0 ? all[index] : all.narrow(0, start, length)).transpose(0, 1);
  }
  at::Tensor OfSums(const at::Tensor& all) const {
    return (start < 0 ? all[index].narrow(1, 0, length) : all.narrow(1, start, length))
        .unsqueeze(2);
  }
};

std::vector<Row> RowsOf(const Call& call) {
  const at::Tensor queries = call.tensor("query");
  std::vector<Row> rows;
  if (queries.dim() == 4) {
    for (int64_t i = 0; i < queries.size(0); ++i) rows.push_back({i, -1, queries.size(1)});
    return rows;
  }
  const at::Tensor starts = OnHost(call.tensor("cum_seq_q"));
  const int32_t* start = starts.data_ptr<int32_t>();
  for (int64_t i = 0; i + 1 < starts.numel(); ++i) {
    rows.push_back({i, start[i], start[i + 1] - start[i]});
  }
  return rows;
}

void CheckSimulated(const Call& call) {
  const at::Tensor starts = call.tensor("cum_seq_q");
  const bool packed = call.tensor("query").dim() == 3;
  if (call.tensor("cu_seqlens_q").defined() || call.tensor("alibi_slopes").defined() ||
      call.tensor("seqused_k").defined() || !call["window_size"].isNone() ||
      call["bias_requires_grad"].toOptional<bool>().value_or(false) ||
      (packed && !starts.equal(call.tensor("cum_seq_k")))) {
    Fault("this form of " + std::string(call.name()) + " is not simulated");
  }
  // The card would leave the rest of such a row out.
  if (packed && starts.diff().max().item<int64_t>() > call["max_q"].toInt()) {
    Fault("a row of " + std::string(call.name()) + " is longer than max_q");
  }
}

at::Tensor Scores(const Call& call, const Row& row, const at::Tensor& queries,
                  const at::Tensor& keys, double scale) {
  const at::Tensor scores = queries.matmul(keys.mT()).mul_(scale);
  if (const at::Tensor bias = call.tensor("bias"); bias.defined()) scores.add_(bias[row.index]);
  // Only one kind of mask counts from the top left.
  const bool from_end = IsFlash(call) || call["custom_mask_type"].toInt() == 2;
  const int64_t diagonal = from_end ? keys.size(1) - row.length : 0;
  const int64_t left = call["window_size_left"].toOptional<int64_t>().value_or(-1);
  const int64_t right =
      IsCausal(call) ? 0 : call["window_size_right"].toOptional<int64_t>().value_or(-1);
  const at::Tensor visible = at::ones({row.length, keys.size(1)}, at::kBool);
  if (right >= 0) visible.tril_(diagonal + right);
  if (left >= 0) visible.triu_(diagonal - left);
  return scores.masked_fill_(visible.logical_not(), -INFINITY);
}

// The forward pass leaves its seed where the backward pass is given it.
uint64_t DropoutSeed(const Call& call) {
  const at::Tensor kept =
      IsBackward(call) ? call.tensor(IsFlash(call) ? "rng_state" : "philox_seed") : call.result(2);
  auto* seed = static_cast<uint64_t*>(kept.data_ptr());
  return IsBackward(call) ? *seed : *seed = call.seed;
}

}  // namespace

bool IsAttention(const Call& call) {
  return call.IsAny({"_flash_attention_forward", "_flash_attention_backward",
                     "_efficient_attention_forward", "_efficient_attention_backward"});
}

void Attend(const Call& call) {
  CheckSimulated(call);
  const at::ScalarType type = call.tensor("query").scalar_type();
  const double scale =
      call["scale"].toOptional<double>().value_or(1 / std::sqrt(call.tensor("query").size(-1)));
  const double dropout = call["dropout_p"].toDouble();
  const at::Generator generator =
      at::detail::createCPUGenerator(dropout > 0 ? DropoutSeed(call) : 0);
  // What the kernels hand to tensor cores is in the inputs' type.
  const auto rounded = [&](const at::Tensor& x) { return x.to(type).to(at::kFloat); };
  for (const Row& row : RowsOf(call)) {
    const auto input = [&](const char* name) { return row.Of(call.tensor(name)).to(at::kFloat); };
    const at::Tensor queries = input("query");
    const int64_t group = queries.size(0) / call.tensor("key").size(-2);
    const at::Tensor keys = input("key").repeat_interleave(group, 0);
    const at::Tensor values = input("value").repeat_interleave(group, 0);
    const at::Tensor scores = Scores(call, row, queries, keys, scale);
    const at::Tensor kept = dropout > 0
                                ? at::rand(scores.sizes(), generator).ge(dropout) / (1 - dropout)
                                : at::ones({});
    if (!IsBackward(call)) {
      const at::Tensor sums = scores.logsumexp(2, true);
      row.Of(call.result(0)).copy_(rounded((scores - sums).exp_() * kept).matmul(values));
      if (call.result(1).numel() > 0) row.OfSums(call.result(1)).copy_(sums);
      continue;
    }
    // From the forward pass's result and sums, as the kernels do, so that both must be intact.
    const at::Tensor gradient = input(IsFlash(call) ? "grad_out" : "grad_out_");
    const at::Tensor shares = (scores - row.OfSums(call.tensor("logsumexp"))).exp_();
    const at::Tensor of_scores = rounded(
        shares * ((gradient.matmul(values.mT()) * kept) - (gradient * input("out")).sum(2, true)));
    const auto by_key = [&](const at::Tensor& x) {
      return rounded(x).unflatten(0, {-1, group}).sum(1);
    };
    row.Of(call.result(0)).copy_(of_scores.matmul(keys) * scale);
    row.Of(call.result(1)).copy_(by_key(of_scores.mT().matmul(queries) * scale));
    row.Of(call.result(2)).copy_(by_key(rounded(shares * kept).mT().matmul(gradient)));
  }
}

double AttentionFlops(const Call& call) {
  const at::Tensor queries = call.tensor("query");
  double pairs = 0;
  for (const Row& row : RowsOf(call)) {
    pairs += static_cast<double>(row.length * row.Of(OnHost(call.tensor("key"))).size(1));
  }
  // Two matmuls forwards, and five backwards, since the scores are computed again.
  return (IsBackward(call) ? 10 : 4) * (IsCausal(call) ? pairs / 2 : pairs) *
         static_cast<double>(queries.size(-2) * queries.size(-1));
}

}  // namespace ballast::simulator
