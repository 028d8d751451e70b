#pragma once

#include <span>

#include "worker/trainer/data/token_file.h"
#include "worker/trainer/torch.h"

namespace ballast {

// The rows of one pass on one rank. Short rows are padded at the end, where
// causal attention hides the padding from every real token.
struct MicroBatch {
  // [rows, length]. Undefined when the rank has no rows for this pass.
  at::Tensor ids;
  // The places in the flattened `ids` that predict a target, and those targets.
  at::Tensor places;
  at::Tensor targets;

  bool empty() const { return !ids.defined(); }
};

absl::StatusOr<MicroBatch> LoadMicroBatch(const TokenFile& file,
                                          std::span<const TokenFile::Extent> rows,
                                          at::Device device);

}  // namespace ballast
