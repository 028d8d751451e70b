#include "common/data/batch_order.h"

#include <algorithm>
#include <array>
#include <bit>

#include "common/storage/checksum.h"

namespace ballast {
namespace {

// A keyed permutation of [0, count) that needs no table: a Feistel network on
// the next even number of bits, applied again until it lands inside the range.
uint64_t Permute(uint64_t index, uint64_t count, uint64_t seed, uint64_t epoch) {
  constexpr uint64_t kRounds = 8;
  // With fewer bits than this the network mixes poorly.
  const int half_bits = std::max<int>(4, (std::bit_width(count - 1) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  do {
    uint64_t left = index >> half_bits;
    uint64_t right = index & mask;
    for (uint64_t round = 0; round < kRounds; ++round) {
      const std::array words = {epoch, round, right};
      left ^= StableHash({reinterpret_cast<const char*>(words.data()), sizeof words}, seed) & mask;
      std::swap(left, right);
    }
    index = (left << half_bits) | right;
  } while (index >= count);
  return index;
}

}  // namespace

BatchOrder BatchOrder::Of(const v1::JobSpec& spec, const v1::TokenSet& set) {
  return {.rows = set.rows(),
          .batch_size = spec.training().batch_size(),
          .shuffle = spec.data().shuffle(),
          .seed = spec.training().seed(),
          .sources = {set.sources().begin(), set.sources().end()}};
}

int64_t BatchOrder::RowAfter(int64_t rows_seen) const {
  const auto pick = [&](int64_t place, int64_t count, uint64_t key) {
    return shuffle ? static_cast<int64_t>(Permute(place % count, count, key, place / count))
                   : place % count;
  };
  int64_t weights = 0;
  for (const v1::TokenSet::Source& source : sources) weights += source.weight();
  // Each source takes evenly spaced places, of those that the sources before it leave.
  for (int64_t first = 0, place = rows_seen; const v1::TokenSet::Source& source : sources) {
    const auto taken = [&](int64_t places) {
      return static_cast<int64_t>(__int128_t{places} * source.weight() / weights);
    };
    if (taken(place + 1) > taken(place)) {
      return first + pick(taken(place), source.rows(), StableHash(source.name(), seed));
    }
    place -= taken(place);
    weights -= source.weight();
    first += source.rows();
  }
  return pick(rows_seen, rows, seed);
}

std::vector<int64_t> BatchOrder::BatchAfter(int64_t rows_seen) const {
  std::vector<int64_t> batch(std::min(batch_size, rows - (rows_seen % rows)));
  for (int64_t& row : batch) row = RowAfter(rows_seen++);
  return batch;
}

Range ShareOf(int64_t count, int rank, int ranks) {
  const auto start = [&](int64_t index) {
    return (index * (count / ranks)) + std::min(index, count % ranks);
  };
  return {.begin = start(rank), .end = start(rank + 1)};
}

}  // namespace ballast
