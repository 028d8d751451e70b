// Chooses among the layouts, which leave the result alone: a smaller micro-batch, recomputed
// activations, full sharding, and on a GPU the optimizer and then all offloaded.
#pragma once

#include "worker/trainer/memory/estimate.h"

namespace ballast {

// What a rank's tensors may plan on.
struct Budget {
  int64_t device_bytes = 0;
  // For what it offloads; 0 for no limit.
  int64_t host_bytes = 0;

  bool HasHostRoomFor(int64_t bytes) const { return host_bytes == 0 || bytes <= host_bytes; }
  bool Holds(const v1::Sizing::Estimate& estimate) const {
    return estimate.bytes() <= device_bytes && HasHostRoomFor(estimate.host_bytes());
  }
};

// Of a GPU, or of a CPU slot's share of memory, with `device_bytes`; 0 if that is unknown and the
// spec sets no limit.
int64_t MemoryBudget(const v1::JobSpec& spec, bool on_cuda, int64_t device_bytes);

v1::Sizing::Estimate EstimateOf(const Workload& work, const v1::Layout& layout);

// The first that fits with some room to spare, with its largest micro-batch; or else the smallest.
// A micro-batch above 1 that the spec sets is tried as it is, unless not even the state fits and
// another layout does.
v1::Layout ChooseLayout(const Workload& work, const Budget& budget);

// With the fallbacks that the server chooses from if `layout` runs out of memory.
v1::Sizing SizeUp(const Workload& work, const v1::Layout& layout, const Budget& budget);

// For people; empty if the host has room for them besides what a rank offloads. State that is
// offloaded `in_place` is its own first slot.
std::string WhyNoRoomForSnapshots(const v1::Plan& plan, int ranks, int64_t offloaded_bytes,
                                  bool in_place, const Budget& budget);

// How much room there must be for a job that has been crowded out to go back.
int64_t RoomToGoBack(const Workload& work, const v1::Layout::Crowded& crowded,
                     const Budget& budget);

}  // namespace ballast
