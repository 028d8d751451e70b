#pragma once

#include <span>

#include "worker/trainer/data/token_file.h"
#include "worker/trainer/kernels/attention.h"

namespace ballast {

// The rows of one pass on one rank, end to end, with no padding.
struct MicroBatch {
  // By token. Undefined when the rank has no rows for this pass.
  at::Tensor ids;
  // By token: its place in its own row.
  at::Tensor positions;
  // The tokens that predict a target, and those targets.
  at::Tensor places;
  at::Tensor targets;
  RowBounds rows;

  bool empty() const { return !ids.defined(); }
};

// It does not wait for the device.
MicroBatch MakeMicroBatch(std::span<const TokenFile::Row> rows, at::Device device);

}  // namespace ballast
