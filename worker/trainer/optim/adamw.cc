#include "worker/trainer/optim/adamw.h"

#include "common/units.h"
#include "worker/trainer/checkpoint/reader.h"
#include "worker/trainer/optim/code_book.h"

namespace ballast {

AdamW::AdamW(const Model& model, const Buckets& buckets, v1::OptimizerSpec spec, at::Device device)
    : buckets_(buckets),
      spec_(std::move(spec)),
      device_(device),
      quantizers_{Quantizer(true, device), Quantizer(false, device)} {
  for (const Bucket& bucket : buckets) {
    if (!bucket.layout().trainable) continue;
    for (const Piece& piece : bucket.pieces()) {
      AddSlice(model.parameters[piece.parameter], bucket, piece);
    }
  }
}

void AdamW::AddSlice(const Parameter& parameter, const Bucket& bucket, const Piece& piece) {
  const auto keep = [&](std::string_view kind, const at::Tensor& padded) {
    state_.push_back({.name = StateName(kind, parameter.name),
                      .data = padded.narrow(0, 0, piece.count),
                      .begin = piece.begin});
  };
  const int64_t blocks = CeilDiv(piece.count, kBlock);
  const bool quantized = spec_.type() == "adamw_8bit" && parameter.elements() >= kSmallestQuantized;
  Slice slice;
  slice.weights = bucket.shard().narrow(0, piece.offset, blocks * kBlock);
  slice.gradient = bucket.gradient().narrow(0, piece.offset, blocks * kBlock);
  slice.decays = parameter.decays();
  keep(kWeightsKind, slice.weights);
  for (const int moment : {0, 1}) {
    const std::string kind = moment == 0 ? "exp_avg" : "exp_avg_sq";
    if (!quantized) {
      slice.moments[moment] = at::zeros_like(slice.weights);
      keep(kind, slice.moments[moment]);
      continue;
    }
    slice.moments[moment] =
        at::full_like(slice.weights, quantizers_[moment].zero_code(), at::kByte);
    slice.scales[moment] = at::zeros({blocks}, slice.weights.options());
    keep(kind + "_codes", slice.moments[moment]);
    state_.push_back({.name = StateName(kind + "_scales", parameter.name),
                      .data = slice.scales[moment],
                      .begin = piece.begin / kBlock});
  }
  if (quantized) {
    quantized_.push_back(std::move(slice));
  } else {
    (slice.decays ? decaying_ : undecaying_).push_back(std::move(slice));
  }
}

void AdamW::Update(int step, double learning_rate, double gradient_factor) {
  for (const Bucket& bucket : buckets_) {
    if (bucket.layout().trainable && gradient_factor != 1) bucket.gradient().mul_(gradient_factor);
  }
  const Rates rates{.step = at::full({}, step, at::device(device_).dtype(at::kFloat)),
                    .learning_rate = learning_rate};
  Apply(decaying_, rates);
  Apply(undecaying_, rates);
  for (const Slice& slice : quantized_) ApplyQuantized(slice, rates);
}

void AdamW::Apply(const std::vector<Slice>& slices, const Rates& rates) const {
  if (slices.empty()) return;
  std::array<std::vector<at::Tensor>, 4> lists;
  for (const Slice& slice : slices) {
    lists[0].push_back(slice.weights);
    lists[1].push_back(slice.gradient);
    lists[2].push_back(slice.moments[0]);
    lists[3].push_back(slice.moments[1]);
  }
  at::_fused_adamw_(lists[0], lists[1], lists[2], lists[3], /*max_exp_avg_sqs=*/{},
                    std::vector<at::Tensor>(slices.size(), rates.step), rates.learning_rate,
                    spec_.betas(0), spec_.betas(1),
                    slices.front().decays ? spec_.weight_decay() : 0, spec_.epsilon(),
                    /*amsgrad=*/false, /*maximize=*/false);
}

void AdamW::ApplyQuantized(const Slice& slice, const Rates& rates) const {
  // In runs, so that the decoded moments fit in a CPU's cache or a corner of a GPU.
  const int64_t run = device_.is_cpu() ? 1 << 15 : 1 << 23;
  for (int64_t begin = 0; begin < slice.weights.numel(); begin += run) {
    const auto values = [&](const at::Tensor& all) { return all.slice(0, begin, begin + run); };
    const auto scales = [&](int moment) {
      return slice.scales[moment].slice(0, begin / kBlock, (begin + run) / kBlock);
    };
    Slice decoded;
    decoded.weights = values(slice.weights);
    decoded.gradient = values(slice.gradient);
    decoded.decays = slice.decays;
    for (const int moment : {0, 1}) {
      decoded.moments[moment] =
          quantizers_[moment].Decode(values(slice.moments[moment]), scales(moment));
    }
    // The weights move by the unrounded moments.
    Apply({decoded}, rates);
    for (const int moment : {0, 1}) {
      quantizers_[moment].Encode(decoded.moments[moment], values(slice.moments[moment]),
                                 scales(moment));
    }
  }
}

}  // namespace ballast
