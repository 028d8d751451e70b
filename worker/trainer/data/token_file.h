// Reads the token files that ballast-prepare writes (docs/data.md).
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ballast/v1/plan.pb.h"
#include "common/base/files.h"
#include "common/data/token_format.h"

namespace ballast {

// Rows are read on demand, so memory does not grow with the data. Whatever the
// files hold, a row that is returned is within the bounds that its TokenSet states.
class TokenFile {
 public:
  using Extent = RowExtent;
  struct Row {
    std::vector<int32_t> ids;
    // Unshifted: the token at i - 1 predicts labels[i].
    std::vector<int32_t> labels;
  };

  static absl::StatusOr<TokenFile> Open(const v1::TokenSet& set);

  const v1::TokenSet& set() const { return set_; }
  int64_t rows() const { return set_.rows(); }
  absl::StatusOr<Extent> Locate(int64_t row) const;
  absl::StatusOr<Row> Read(const Extent& extent) const;

 private:
  TokenFile(v1::TokenSet set, File rows, File ids)
      : set_(std::move(set)), rows_(std::move(rows)), ids_(std::move(ids)) {}

  v1::TokenSet set_;
  File rows_;
  File ids_;
  std::optional<File> labels_;
};

}  // namespace ballast
