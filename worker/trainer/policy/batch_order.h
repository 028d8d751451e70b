// Which rows a step sees, and which rank sees them. Pure, and part of the
// checkpoint format: a stored position means the same rows in every release.
#pragma once

#include <cstdint>
#include <vector>

namespace ballast {

struct BatchOrder {
  int64_t rows = 0;
  int64_t batch_size = 0;
  bool shuffle = false;
  int32_t seed = 0;

  // The batch that follows `rows_seen` rows. It never crosses an epoch's end.
  std::vector<int64_t> BatchAfter(int64_t rows_seen) const;
};

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

// One rank's part of `count` things. Lower ranks get the odd ones.
Range ShareOf(int64_t count, int rank, int ranks);

}  // namespace ballast
