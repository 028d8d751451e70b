#include "worker/trainer/sharding/bucket.h"

#include <algorithm>

#include "common/base/units.h"
#include "worker/trainer/format/scalar_type.h"

namespace ballast {

Bucket::Bucket(const Model& model, BucketLayout layout, const Keeping& keeping, Collectives& ranks,
               const Kernels& kernels)
    : model_(model),
      layout_(std::move(layout)),
      ranks_(ranks),
      kernels_(kernels),
      pieces_(layout_.PiecesOf(ranks.rank())),
      weights_(layout_.members.size()),
      keeps_gradient_(keeping.gradient) {
  const auto make = [&](int64_t elements, DType type) {
    return at::empty({elements}, at::device(kernels.device()).dtype(ToScalarType(type)));
  };
  for (size_t i = 0; Weight& weight : weights_) {
    weight.trainable = layout_.trainable;
    weight.scale = model.parameters[layout_.members[i++].parameter].scale;
  }
  if (keeping.weights) {
    kept_ = make(layout_.full_elements, keeping.type);
    (keeping.type == layout_.type ? shard_ : cast_) = OurPart(kept_);
  }
  if (!shard_.defined()) shard_ = make(layout_.shard_elements, layout_.type);
  shard_.zero_();
  if (!layout_.trainable) return;
  if (keeps_gradient_) {
    unreduced_ = make(layout_.full_elements, DType::kF32);
    PointWeightsAt(unreduced_, &Weight::gradient);
  }
  gradient_ = keeps_gradient_ ? OurPart(unreduced_) : at::empty_like(shard_);
}

at::Tensor Bucket::OurPart(const at::Tensor& whole) const {
  return whole.narrow(0, ranks_.rank() * layout_.shard_elements, layout_.shard_elements);
}

void Bucket::PointWeightsAt(const at::Tensor& whole, at::Tensor Weight::* part) {
  for (size_t i = 0; const BucketLayout::Member& member : layout_.members) {
    weights_[i++].*part = whole.defined() ? whole.narrow(0, member.offset, member.elements)
                                                .view(model_.parameters[member.parameter].shape)
                                          : whole;
  }
}

void Bucket::StartGather(at::ScalarType type) {
  if (std::exchange(in_use_, true)) return;
  if (kept_.defined() && kept_.scalar_type() == type) {
    if (cast_.defined() && !std::exchange(was_cast_, true)) cast_.copy_(shard_);
    if (!std::exchange(kept_is_whole_, true)) gathering_ = ranks_.StartGather(kept_);
    return PointWeightsAt(kept_, &Weight::value);
  }
  const at::Tensor whole = at::empty({layout_.full_elements}, shard_.options().dtype(type));
  OurPart(whole).copy_(shard_);
  gathering_ = ranks_.StartGather(whole);
  PointWeightsAt(whole, &Weight::value);
}

void Bucket::Gather(at::ScalarType type) {
  StartGather(type);
  if (gathering_) ranks_.FinishGather(*std::exchange(gathering_, std::nullopt));
}

void Bucket::Release() {
  PointWeightsAt({}, &Weight::value);
  in_use_ = false;
}

void Bucket::ForgetGradient() {
  for (Weight& weight : weights_) weight.written = false;
  reduced_ = false;
}

void Bucket::OpenGradient() {
  if (unreduced_.defined()) return;
  unreduced_ = at::empty({layout_.full_elements}, gradient_.options());
  PointWeightsAt(unreduced_, &Weight::gradient);
}

void Bucket::StartReduce() {
  // What no layer wrote: the gaps between members, and all of a rank that had no rows.
  int64_t clean = 0;
  const auto zero_up_to = [&](int64_t end) {
    if (clean < end) unreduced_.slice(0, clean, end).zero_();
  };
  for (size_t i = 0; const BucketLayout::Member& member : layout_.members) {
    if (!std::exchange(weights_[i++].written, false)) continue;
    zero_up_to(member.offset);
    clean = member.offset + member.elements;
  }
  zero_up_to(layout_.full_elements);
  if (ranks_.size() > 1) {
    const at::Tensor squares = kernels_.BlockSquares(unreduced_);
    own_squares_ = reduced_ ? own_squares_.add_(squares) : squares;
  }
  reducing_ = ranks_.StartReduce(unreduced_);
}

void Bucket::FinishReduce() {
  ranks_.FinishReduce(reducing_, gradient_, std::exchange(reduced_, true));
  if (keeps_gradient_) return;
  unreduced_.reset();
  PointWeightsAt({}, &Weight::gradient);
}

std::optional<int> Bucket::FirstOverflow() const {
  if (!layout_.trainable) return std::nullopt;
  const at::Tensor finite =
      (ranks_.size() > 1 ? own_squares_ : kernels_.BlockSquares(gradient_)).isfinite().cpu();
  std::optional<int> first;
  for (const BucketLayout::Member& member : layout_.members) {
    const at::Tensor blocks =
        finite.narrow(0, member.offset / kBlock, CeilDiv(member.elements, kBlock));
    if (!blocks.all().item<bool>()) first = std::max(first.value_or(0), member.parameter);
  }
  return first;
}

}  // namespace ballast
