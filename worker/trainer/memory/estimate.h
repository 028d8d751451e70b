// Predicts a rank's peak tensor memory. The terms follow what engine/passes.cc and model/layers.cc
// keep alive; a test holds the sum to the allocator's count.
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

// For a micro-batch of the plan's longest rows. An fp16 step that no scale can help is `redone` in
// bf16; or in fp32, half the rows at a time.
int64_t EstimatePeakBytes(const Workload& work, const v1::Layout& layout, bool redone = false);
// The part of that which is the shards of weights, gradients and moments.
int64_t RestingBytes(const Workload& work, const v1::Layout& layout);
// What the layout offloads. Snapshots come on top.
int64_t EstimateHostBytes(const Workload& work, const v1::Layout& layout);

// Of all shards together.
int64_t CheckpointBytes(const Model& model, const v1::JobSpec& spec);

}  // namespace ballast
