#include "worker/trainer/sharding/shard_layout.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>

#include "common/base/units.h"

namespace ballast {

std::vector<Piece> BucketLayout::PiecesOf(int rank) const {
  const int64_t shard_begin = rank * shard_elements;
  std::vector<Piece> pieces;
  for (const Member& member : members) {
    const int64_t begin = std::max(member.offset, shard_begin);
    const int64_t end = std::min(member.offset + member.elements, shard_begin + shard_elements);
    if (begin >= end) continue;
    pieces.push_back({.parameter = member.parameter,
                      .begin = begin - member.offset,
                      .count = end - begin,
                      .offset = begin - shard_begin});
  }
  return pieces;
}

std::vector<BucketLayout> LayOutBuckets(const Model& model, int ranks) {
  std::map<std::tuple<int, bool, bool, DType>, BucketLayout> by_kind;
  std::vector<int> order(model.parameters.size());
  std::iota(order.begin(), order.end(), 0);
  // Matrices that lie end to end can be multiplied as one.
  std::ranges::stable_partition(
      order, [&](int index) { return model.parameters[index].role == Parameter::Role::kLinear; });
  for (const int index : order) {
    const Parameter& parameter = model.parameters[index];
    BucketLayout& bucket =
        by_kind[{parameter.unit, parameter.shared, parameter.trainable, parameter.type}];
    bucket.members.push_back(
        {.parameter = index, .offset = bucket.full_elements, .elements = parameter.elements()});
    bucket.full_elements += CeilDiv(parameter.elements(), kBlock) * kBlock;
  }
  std::vector<BucketLayout> buckets;
  for (auto& [kind, bucket] : by_kind) {
    std::tie(bucket.unit, bucket.shared, bucket.trainable, bucket.type) = kind;
    bucket.shard_elements = CeilDiv(bucket.full_elements / kBlock, ranks) * kBlock;
    bucket.full_elements = bucket.shard_elements * ranks;
    buckets.push_back(std::move(bucket));
  }
  return buckets;
}

Keeping WhatIsKept(const BucketLayout& bucket, const v1::JobSpec& spec, const v1::Layout& layout) {
  const int ranks = spec.resources().ranks();
  const bool resident = layout.sharding() == "optimizer";
  const DType type = DTypeOfPrecision(spec.training().precision());
  // A lone rank's shards are whole already.
  return {
      .type = type,
      .weights = resident || (ranks == 1 && bucket.type == type),
      .gradient = bucket.trainable &&
                  (ranks == 1 || (resident && layout.micro_batch_size() <
                                                  CeilDiv(spec.training().batch_size(), ranks)))};
}

}  // namespace ballast
