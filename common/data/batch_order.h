// Which rows a step sees, and which rank sees them. Pure, and part of the
// checkpoint format: a stored position means the same rows in every release.
#pragma once

#include <cstdint>
#include <vector>

#include "ballast/v1/plan.pb.h"

namespace ballast {

struct BatchOrder {
  static BatchOrder Of(const v1::JobSpec& spec, const v1::TokenSet& set);

  int64_t rows = 0;
  int64_t batch_size = 0;
  bool shuffle = false;
  int32_t seed = 0;
  // A mixture draws from these in turn, by weight. Each goes through epochs of its own.
  std::vector<v1::TokenSet::Source> sources = {};

  // The row that follows `rows_seen` rows.
  int64_t RowAfter(int64_t rows_seen) const;
  // The batch that does. It never crosses an epoch's end.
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
