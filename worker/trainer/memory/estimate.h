// Predicts a rank's peak tensor memory, and chooses a layout from it. The terms
// follow what engine/passes.cc and model/layers.cc keep alive; a test holds
// the sum to the allocator's count.
#pragma once

#include <cstdint>

#include "ballast/v1/rank.pb.h"
#include "worker/trainer/model/model.h"

namespace ballast {

struct Workload {
  const Model& model;
  const v1::JobSpec& spec;
  const v1::Plan& plan;
  // Of the oldest card; 0 on CPUs.
  int compute_capability;
};

// For a micro-batch of the plan's longest rows.
int64_t EstimatePeakBytes(const Workload& work, const v1::Layout& layout);

// Of all shards together.
int64_t CheckpointBytes(const Model& model, const v1::JobSpec& spec);

// What a rank's tensors may plan to take of a GPU, or of a CPU slot's share of
// memory, with `device_bytes`; 0 if that is unknown and the spec sets no limit.
int64_t MemoryBudget(const v1::JobSpec& spec, bool on_cuda, int64_t device_bytes);

// What the spec fixes, and for the rest the fastest that fits in the budget:
// `optimizer` sharding if it can, then the largest micro-batch. If nothing fits,
// the smallest.
v1::Layout ChooseLayout(const Workload& work, int64_t budget_bytes);

// The ladder that the server climbs down if `layout` runs out of memory: a smaller
// micro-batch, then recomputed activations, then full sharding.
v1::Sizing SizeUp(const Workload& work, const v1::Layout& layout);

}  // namespace ballast
