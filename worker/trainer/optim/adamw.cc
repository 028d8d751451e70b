#include "worker/trainer/optim/adamw.h"

#include "common/base/units.h"
#include "worker/trainer/base/activity.h"
#include "worker/trainer/checkpoint/reader.h"
#include "worker/trainer/kernels/code_book.h"

namespace ballast {

AdamW::AdamW(const Model& model, Buckets& buckets, v1::OptimizerSpec spec, const Kernels& kernels)
    : buckets_(buckets), spec_(std::move(spec)), kernels_(kernels) {
  for (const Bucket& bucket : buckets) {
    if (!bucket.layout().trainable) continue;
    for (size_t i = 0; const Piece& piece : bucket.pieces()) {
      AddSlice(model.parameters[piece.parameter], bucket, i++);
    }
  }
}

void AdamW::AddSlice(const Parameter& parameter, const Bucket& bucket, size_t index) {
  const Piece& piece = bucket.pieces()[index];
  const auto keep = [&](std::string_view kind, const at::Tensor& padded) {
    state_.push_back(
        {.name = StateName(kind, parameter.name),
         .data = padded.numel() == piece.count ? padded : padded.narrow(0, 0, piece.count),
         .begin = piece.begin});
  };
  const int64_t blocks = CeilDiv(piece.count, kBlock);
  const bool quantized = spec_.type() == "adamw_8bit" && parameter.elements() >= kSmallestQuantized;
  const auto ours = [&](const at::Tensor& all) {
    return all.defined() ? all.narrow(0, piece.offset, blocks * kBlock) : all;
  };
  UpdateSlice& slice = slices_.emplace_back();
  slice.weights = bucket.stored()[index];
  slice.gradient = ours(bucket.gradient());
  slice.cast = ours(bucket.cast());
  slice.decays = parameter.decays();
  keep(kWeightsKind, slice.weights);
  for (const int moment : {0, 1}) {
    const std::string kind = moment == 0 ? "exp_avg" : "exp_avg_sq";
    slice.moments[moment] = at::empty_like(slice.weights, quantized ? at::kByte : at::kFloat);
    if (quantized) slice.scales[moment] = at::empty({blocks}, slice.weights.options());
    // Only the padding, so that memory which a snapshot's slot replaces is never touched.
    slice.moments[moment].slice(0, piece.count).fill_(Zero(slice, moment));
    keep(quantized ? kind + "_codes" : kind, slice.moments[moment]);
    if (!quantized) continue;
    state_.push_back({.name = StateName(kind + "_scales", parameter.name),
                      .data = slice.scales[moment],
                      .begin = piece.begin / kBlock});
  }
}

int64_t AdamW::Zero(const UpdateSlice& slice, int moment) const {
  return slice.quantized() ? kernels_.quantizer(moment).zero_code() : 0;
}

void AdamW::ZeroMoments() const {
  for (const UpdateSlice& slice : slices_) {
    for (const int moment : {0, 1}) {
      slice.moments[moment].fill_(Zero(slice, moment));
      if (slice.quantized()) slice.scales[moment].zero_();
    }
    NoteMove();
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
