#include "worker/trainer/optim/adamw.h"

#include "common/base/units.h"
#include "worker/trainer/checkpoint/reader.h"
#include "worker/trainer/kernels/code_book.h"

namespace ballast {

AdamW::AdamW(const Model& model, Buckets& buckets, v1::OptimizerSpec spec, const Kernels& kernels)
    : buckets_(buckets), spec_(std::move(spec)), kernels_(kernels) {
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
  const auto ours = [&](const at::Tensor& all) {
    return all.defined() ? all.narrow(0, piece.offset, blocks * kBlock) : all;
  };
  UpdateSlice& slice = slices_.emplace_back();
  slice.weights = ours(bucket.shard());
  slice.gradient = ours(bucket.gradient());
  slice.cast = ours(bucket.cast());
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
        at::full_like(slice.weights, kernels_.quantizer(moment).zero_code(), at::kByte);
    slice.scales[moment] = at::zeros({blocks}, slice.weights.options());
    keep(kind + "_codes", slice.moments[moment]);
    state_.push_back({.name = StateName(kind + "_scales", parameter.name),
                      .data = slice.scales[moment],
                      .begin = piece.begin / kBlock});
  }
}

void AdamW::Update(int step, double learning_rate, double gradient_factor) {
  kernels_.AdamW(slices_, {.step = step,
                           .learning_rate = learning_rate,
                           .gradient_factor = gradient_factor,
                           .betas = {spec_.betas(0), spec_.betas(1)},
                           .epsilon = spec_.epsilon(),
                           .weight_decay = spec_.weight_decay()});
  for (Bucket& bucket : buckets_) {
    if (bucket.layout().trainable) bucket.NoteUpdate();
  }
}

}  // namespace ballast
