#include "worker/trainer/sharding/bucket.h"

#include <algorithm>

#include "common/base/units.h"
#include "worker/trainer/base/activity.h"
#include "worker/trainer/device/cuda.h"
#include "worker/trainer/format/scalar_type.h"

namespace ballast {

Bucket::Bucket(const Model& model, BucketLayout layout, const Keeping& keeping, Collectives& ranks,
               const Kernels& kernels, const Transfers& transfers)
    : layout_(std::move(layout)),
      keeping_(keeping),
      ranks_(ranks),
      kernels_(kernels),
      transfers_(transfers),
      pieces_(layout_.PiecesOf(ranks.rank())),
      weights_(layout_.members.size()) {
  for (size_t i = 0; Weight& weight : weights_) {
    weight.parameter = &model.parameters[layout_.members[i++].parameter];
  }
  const int64_t length = layout_.Length(layout_.shard_elements);
  const at::ScalarType stored_type = ToScalarType(layout_.type);
  const at::ScalarType gathered_type = ToScalarType(keeping.type);
  if (keeping.weights) kept_ = MakeOnDevice(length * ranks.size(), gathered_type);
  if (!keeping.on_host) {
    if (keeping.weights) (gathered_type == stored_type ? shard_ : cast_) = OurPart(kept_);
    if (!shard_.defined()) shard_ = MakeOnDevice(length, stored_type);
    shard_.zero_();
  } else if (!layout_.trainable) {
    shard_ = MakePinned(length, stored_type);
  } else {
    cast_ = MakePinned(length, gathered_type);
    if (!keeping.weights && !keeping.streamed) resident_ = MakeOnDevice(length, gathered_type);
  }
  for (const Piece& piece : pieces_) {
    stored_.push_back(shard_.defined() ? Slice(shard_, piece.offset, piece.count)
                                       : at::empty({layout_.Length(piece.count)}));
    if (!shard_.defined()) stored_.back().slice(0, piece.count).zero_();
  }
  if (!layout_.trainable) return;
  if (keeping.gradient) {
    OpenGradient();
    gradient_ = OurPart(unreduced_);
  } else {
    gradient_ = keeping.on_host ? MakePinned(length, at::kFloat) : MakeOnDevice(length, at::kFloat);
  }
}

at::Tensor Bucket::MakeOnDevice(int64_t length, at::ScalarType type) const {
  return at::empty({length}, at::device(kernels_.device()).dtype(type));
}

at::Tensor Bucket::OurPart(const at::Tensor& whole) const {
  const int64_t length = whole.numel() / ranks_.size();
  return whole.narrow(0, ranks_.rank() * length, length);
}

at::Tensor Bucket::Slice(const at::Tensor& buffer, int64_t offset, int64_t elements) const {
  const at::Tensor flat = buffer.narrow(0, layout_.Length(offset), layout_.Length(elements));
  return layout_.quantized() ? flat.view({-1, nf4::GroupBytes(layout_.quantization)}) : flat;
}

void Bucket::PointWeightsAt(const at::Tensor& whole, at::Tensor Weight::* part) {
  for (size_t i = 0; const BucketLayout::Member& member : layout_.members) {
    Weight& weight = weights_[i++];
    if (!whole.defined()) {
      (weight.*part).reset();
    } else if (layout_.quantized()) {
      weight.*part = Slice(whole, member.offset, member.elements);
    } else {
      weight.*part = whole.narrow(0, member.offset, member.elements).view(weight.parameter->shape);
    }
  }
}

at::Tensor Bucket::Magnitudes() const {
  if (magnitudes_.defined()) return magnitudes_;
  if (pieces_.empty()) return at::empty({0});
  std::vector<at::Tensor> extremes;
  for (size_t i = 0; const Piece& piece : pieces_) {
    const at::Tensor& ours = stored_[i++];
    const auto [least, most] = at::aminmax(layout_.quantized() ? kernels_.Nf4Scales(ours)
                                                               : ours.narrow(0, 0, piece.count));
    extremes.insert(extremes.end(), {least, most});
    NoteMove();
  }
  at::Tensor found = at::stack(extremes).cpu().abs().view({-1, 2}).amax(1);
  if (!layout_.trainable) magnitudes_ = found;
  return found;
}

void Bucket::CopyPiecesTo(const at::Tensor& shard) const {
  if (shard_.defined()) {
    shard.copy_(shard_);
    return;
  }
  for (size_t i = 0; const Piece& piece : pieces_) {
    Slice(shard, piece.offset, piece.count).copy_(stored_[i++]);
  }
}

void Bucket::Upload(const at::Tensor& ours) {
  if (!layout_.trainable) return Transfers::Upload(ours, shard_);
  // A step that is redone in a wider type is rare, so it may wait for pageable memory.
  if (ours.scalar_type() != cast_.scalar_type()) return CopyPiecesTo(ours);
  if (!resident_.defined()) return Transfers::Upload(ours, cast_);
  if (!std::exchange(uploaded_, true)) Transfers::Upload(resident_, cast_);
  ours.copy_(resident_);
}

void Bucket::StartGather(at::ScalarType type) {
  if (std::exchange(in_use_, true)) return;
  for (Weight& weight : weights_) weight.type = type;
  if (layout_.quantized()) type = at::kByte;
  const bool is_usual = type == ToScalarType(keeping_.type);
  if (is_usual && cast_.defined() && !std::exchange(was_cast_, true)) CopyPiecesTo(cast_);
  const bool is_kept = is_usual && kept_.defined();
  const at::Tensor whole =
      is_kept ? kept_ : MakeOnDevice(layout_.Length(layout_.full_elements), type);
  PointWeightsAt(whole, &Weight::value);
  if (is_kept && std::exchange(kept_is_whole_, true)) return;
  if (!keeping_.on_host) {
    if (!is_kept) CopyPiecesTo(OurPart(whole));
    gathering_ = ranks_.StartGather(whole);
    return;
  }
  // The all-gather follows the upload, so who waits for the one has waited for both.
  transfers_.Queue(Transfers::kToDevice, [&] {
    Upload(OurPart(whole));
    gathering_ = ranks_.StartGather(whole);
  });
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
  unreduced_ = MakeOnDevice(layout_.full_elements, at::kFloat);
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
  if (NotesOwnSquares()) {
    const at::Tensor squares = kernels_.BlockSquares(unreduced_);
    own_squares_ = reduced_ ? own_squares_.add_(squares) : squares;
  }
  reducing_ = ranks_.StartReduce(unreduced_);
  if (!keeping_.on_host) return;
  // The device does the sums, so that the host never waits for it.
  downloading_ = transfers_.Queue(Transfers::kToHost, [&] {
    const at::Tensor ours = OurPart(unreduced_);
    ranks_.FinishReduce(reducing_, ours, /*adds=*/false);
    if (reduced_) Transfers::UploadAndAdd(ours, gradient_);
    gradient_.copy_(ours, /*non_blocking=*/true);
  });
}

at::Tensor Bucket::FinishReduce() {
  at::Tensor sum = downloading_ ? OurPart(unreduced_) : gradient_;
  downloading_ ? transfers_.Await(*downloading_) : ranks_.FinishReduce(reducing_, sum, reduced_);
  reduced_ = true;
  if (keeping_.gradient) return sum;
  unreduced_.reset();
  PointWeightsAt({}, &Weight::gradient);
  return sum;
}

std::optional<int> Bucket::FirstOverflow() const {
  if (!layout_.trainable) return std::nullopt;
  const at::Tensor finite =
      (NotesOwnSquares() ? own_squares_ : kernels_.BlockSquares(gradient_)).isfinite().cpu();
  std::optional<int> first;
  for (const BucketLayout::Member& member : layout_.members) {
    const at::Tensor blocks =
        finite.narrow(0, member.offset / kBlock, CeilDiv(member.elements, kBlock));
    if (!blocks.all().item<bool>()) first = std::max(first.value_or(0), member.parameter);
  }
  return first;
}

}  // namespace ballast
