#include "worker/trainer/policy/batch_order.h"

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

std::vector<int64_t> BatchOrder::BatchAfter(int64_t rows_seen) const {
  const int64_t epoch = rows_seen / rows;
  const int64_t first = rows_seen % rows;
  std::vector<int64_t> batch;
  for (int64_t place = first; place < std::min(first + batch_size, rows); ++place) {
    batch.push_back(shuffle ? static_cast<int64_t>(Permute(place, rows, seed, epoch)) : place);
  }
  return batch;
}

Range ShareOf(int64_t count, int rank, int ranks) {
  const auto start = [&](int64_t index) {
    return (index * (count / ranks)) + std::min(index, count % ranks);
  };
  return {.begin = start(rank), .end = start(rank + 1)};
}

}  // namespace ballast
