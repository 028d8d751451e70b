// How parameters are laid out in flat buffers and dealt to ranks.
//
// Every parameter starts on a block boundary and every rank owns a run of whole
// blocks, so a block never straddles two parameters or two ranks, and covers
// the same elements at every rank count.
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
  DType type = DType::kF32;
  std::vector<Member> members;
  // The same on every rank; the last ranks' may be partly or wholly padding.
  int64_t shard_elements = 0;
  int64_t full_elements = 0;

  std::vector<Piece> PiecesOf(int rank) const;
};

// In order of unit.
std::vector<BucketLayout> LayOutBuckets(const Model& model, int ranks);

// What a rank holds whole from step to step. Its shard is then a part of that, if the types agree.
struct Keeping {
  // The compute type.
  DType type = DType::kF32;
  // Gathered once a step, or once for all if they are frozen.
  bool weights = false;
  // Reduced once a step. With one pass a step, keeping it would save nothing.
  bool gradient = false;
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
