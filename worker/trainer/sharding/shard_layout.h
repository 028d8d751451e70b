// How parameters are laid out in flat buffers and dealt to ranks.
//
// Every parameter starts on a block boundary and every rank owns a run of whole
// blocks, so a block never straddles two parameters or two ranks, and covers
// the same elements at every rank count. A quantised bucket's groups do likewise.
#pragma once

#include <cstdint>
#include <vector>

#include "ballast/v1/rank.pb.h"
#include "worker/trainer/kernels/choices.h"
#include "worker/trainer/model/model.h"

namespace ballast {

// The part of one parameter that one rank owns.
struct Piece {
  // An index into Model::parameters.
  int parameter = 0;
  // Within the flattened parameter. A multiple of kBlock.
  int64_t begin = 0;
  int64_t count = 0;
  // Within the rank's shard.
  int64_t offset = 0;
};

// The parameters of one unit that are alike in type, and in being shared and trainable.
struct BucketLayout {
  struct Member {
    int parameter = 0;
    int64_t offset = 0;
    int64_t elements = 0;
  };

  int unit = 0;
  bool shared = false;
  bool trainable = false;
  // kU8 if it is quantised.
  DType type = DType::kF32;
  Quantization quantization = Quantization::kNone;
  std::vector<Member> members;
  // The same on every rank; the last ranks' may be partly or wholly padding.
  int64_t shard_elements = 0;
  int64_t full_elements = 0;

  bool quantized() const { return quantization != Quantization::kNone; }
  // In elements: a block, or a group.
  int64_t alignment() const { return quantized() ? nf4::kGroupValues : kBlock; }
  // How much of a buffer of its `type` so many elements take, once they are padded.
  int64_t Length(int64_t elements) const;
  int64_t Bytes(int64_t elements) const { return Length(elements) * SizeOf(type); }
  std::vector<Piece> PiecesOf(int rank) const;
};

// In order of unit.
std::vector<BucketLayout> LayOutBuckets(const Model& model, int ranks);

// What a rank holds from step to step, and where. Its shard is a part of what it holds whole, if
// the types agree and both are on the device.
struct Keeping {
  // What the weights are gathered in: the compute type, or kU8.
  DType type = DType::kF32;
  // Gathered once a step, or once for all if they are frozen.
  bool weights = false;
  // Reduced once a step. With one pass a step, keeping it would save nothing.
  bool gradient = false;
  // The shard rests in host memory, and with it the gradient's shard and the moments.
  bool on_host = false;
  // And the device holds nothing of it between uses.
  bool streamed = false;
};

Keeping WhatIsKept(const BucketLayout& bucket, const v1::JobSpec& spec, const v1::Layout& layout);

// Whether `stage`, the forward pass of that unit, needs that bucket or parameter.
// A tied head borrows the embedding's.
template <typename Weights>
bool StageUses(const Model& model, int stage, const Weights& weights) {
  return weights.shared || weights.unit == stage ||
         (model.config.tied && stage == model.head_unit() && weights.unit == 0);
}

}  // namespace ballast
