#include "worker/trainer/sharding/bucket.h"

#include <ranges>

#include "worker/trainer/format/scalar_type.h"

namespace ballast {

Bucket::Bucket(const Model& model, BucketLayout layout, Collectives& ranks, at::Device device)
    : model_(model),
      layout_(std::move(layout)),
      ranks_(ranks),
      pieces_(layout_.PiecesOf(ranks.rank())),
      shard_(at::zeros({layout_.shard_elements},
                       at::device(device).dtype(ToScalarType(layout_.type)))) {
  if (!layout_.trainable) return;
  gradient_ = at::zeros_like(shard_);
  block_sums_ = at::zeros({layout_.full_elements / kBlock}, shard_.options());
}

void Bucket::Gather(at::ScalarType type) {
  if (gathered_) return;
  if (full_.defined() && full_.scalar_type() == type) {
    ReallocateStorage(full_);
  } else {
    full_ = at::empty({layout_.full_elements}, shard_.options().dtype(type));
    weights_.clear();
    for (const BucketLayout::Member& member : layout_.members) {
      // variable_data() shares the memory but not the version counter, so
      // gathering again is not an edit in autograd's eyes.
      weights_.push_back(full_.narrow(0, member.offset, member.elements)
                             .view(model_.parameters[member.parameter].shape)
                             .variable_data()
                             .requires_grad_(layout_.trainable));
    }
  }
  // Cast straight into this rank's place, and gather around it.
  full_.narrow(0, ranks_.rank() * shard_.numel(), shard_.numel()).copy_(shard_);
  ranks_.AllGather(full_);
  gathered_ = true;
}

void Bucket::Release() {
  if (gathered_) ReleaseStorage(full_);
  gathered_ = false;
}

void Bucket::ZeroGradient() {
  if (!layout_.trainable) return;
  gradient_.zero_();
  block_sums_.zero_();
}

const at::Tensor& Bucket::Unreduced() {
  if (!unreduced_.defined()) unreduced_ = at::zeros({layout_.full_elements}, gradient_.options());
  return unreduced_;
}

void Bucket::Accumulate(size_t member, const at::Tensor& gradient) {
  const BucketLayout::Member& place = layout_.members[member];
  Unreduced().narrow(0, place.offset, place.elements).view(gradient.sizes()).add_(gradient);
}

void Bucket::Reduce() {
  if (!layout_.trainable) return;
  block_sums_.add_(Unreduced().view({-1, kBlock}).sum(1));
  ranks_.ReduceScatterInto(gradient_, unreduced_);
  ReleaseStorage(unreduced_);
  unreduced_.reset();
}

std::optional<int> Bucket::FirstOverflow() const {
  if (!layout_.trainable) return std::nullopt;
  const at::Tensor blocks = block_sums_.isfinite().logical_not().nonzero();
  if (blocks.numel() == 0) return std::nullopt;
  const int64_t last = blocks.max().item<int64_t>() * kBlock;
  for (const BucketLayout::Member& member : layout_.members | std::views::reverse) {
    if (member.offset <= last) return member.parameter;
  }
  return std::nullopt;
}

}  // namespace ballast
