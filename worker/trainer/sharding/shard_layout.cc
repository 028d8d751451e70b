#include "worker/trainer/sharding/shard_layout.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>

#include "common/base/units.h"

namespace ballast {

int64_t BucketLayout::Length(int64_t elements) const {
  return CeilDiv(elements, alignment()) * (quantized() ? nf4::GroupBytes(quantization) : kBlock);
}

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
  std::map<std::tuple<int, bool, bool, DType, Quantization>, BucketLayout> by_kind;
  std::vector<int> order(model.parameters.size());
  std::iota(order.begin(), order.end(), 0);
  // Matrices that lie end to end can be multiplied as one.
  std::ranges::stable_partition(
      order, [&](int index) { return model.parameters[index].role == Parameter::Role::kLinear; });
  for (const int index : order) {
    const Parameter& parameter = model.parameters[index];
    const std::tuple kind(parameter.unit, parameter.shared, parameter.trainable,
                          parameter.quantized() ? DType::kU8 : parameter.type,
                          parameter.quantization);
    BucketLayout& bucket = by_kind[kind];
    std::tie(bucket.unit, bucket.shared, bucket.trainable, bucket.type, bucket.quantization) = kind;
    bucket.members.push_back(
        {.parameter = index, .offset = bucket.full_elements, .elements = parameter.elements()});
    bucket.full_elements += CeilDiv(parameter.elements(), bucket.alignment()) * bucket.alignment();
  }
  std::vector<BucketLayout> buckets;
  for (auto& [kind, bucket] : by_kind) {
    const int64_t alignment = bucket.alignment();
    bucket.shard_elements = CeilDiv(bucket.full_elements / alignment, ranks) * alignment;
    bucket.full_elements = bucket.shard_elements * ranks;
    buckets.push_back(std::move(bucket));
  }
  return buckets;
}

Keeping WhatIsKept(const BucketLayout& bucket, const v1::JobSpec& spec, const v1::Layout& layout) {
  const int ranks = spec.resources().ranks();
  const bool resident = layout.sharding() == "optimizer";
  const DType type =
      bucket.quantized() ? DType::kU8 : DTypeOfPrecision(spec.training().precision());
  const bool streamed = layout.offload() == "all";
  const bool on_host = streamed || (bucket.trainable && layout.offload() == "optimizer");
  const bool accumulates = layout.micro_batch_size() < CeilDiv(spec.training().batch_size(), ranks);
  // A lone rank's shards are whole already.
  return {.type = type,
          .weights = !streamed && (resident || (ranks == 1 && (bucket.type == type || on_host))),
          .gradient = bucket.trainable && !on_host && (ranks == 1 || (resident && accumulates)),
          .on_host = on_host,
          .streamed = streamed};
}

}  // namespace ballast
