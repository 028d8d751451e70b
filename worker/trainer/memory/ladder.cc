#include "worker/trainer/memory/ladder.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <vector>

#include "common/base/units.h"
#include "common/checkpoint/snapshot_slot.h"
#include "common/job/records.h"
#include "common/job/room_watch.h"
#include "common/job/spec.h"

namespace ballast {
namespace {

// An allowance, not a measurement, for what a GPU holds besides tensors: the context, NCCL's
// buffers, and the reserve that a rank leaves to both.
constexpr int64_t kCudaOverheadBytes = int64_t{2} << 30;

// With room for the estimate's own error, and for a step that is redone in a wider type.
int64_t PlannedBytes(const Workload& work, const v1::Layout& layout) {
  int64_t bytes = EstimatePeakBytes(work, layout);
  if (work.spec.training().precision() == "fp16") {
    bytes = std::max(bytes, EstimatePeakBytes(work, layout, /*redone=*/true));
  }
  return bytes + (bytes / 100 * 15);
}

int32_t RowsOnARank(const v1::JobSpec& spec, int64_t rows) {
  return static_cast<int32_t>(
      CeilDiv(std::min<int64_t>(spec.training().batch_size(), rows), spec.resources().ranks()));
}

v1::Layout WithMicroBatch(v1::Layout layout, int32_t rows) {
  layout.set_micro_batch_size(rows);
  return layout;
}

v1::Layout Offloading(v1::Layout layout, const std::string& offload) {
  layout.set_sharding("full");
  layout.set_recompute_activations(true);
  layout.set_offload(offload);
  return layout;
}

v1::Layout AsSpecified(const Workload& work) {
  const v1::TrainingSpec& training = work.spec.training();
  v1::Layout layout;
  layout.set_device(work.compute_capability == 0 ? "cpu" : "cuda");
  layout.set_recompute_activations(training.recompute_activations());
  layout.set_sharding(training.sharding() == "auto" ? "optimizer" : training.sharding());
  // A CPU's tensors are in host memory already.
  if (work.compute_capability == 0) return layout;
  if (training.offload() == "optimizer") layout.set_offload("optimizer");
  return training.offload() == "all" ? Offloading(layout, "all") : layout;
}

// `first`, and those that save more whatever their micro-batch, fastest first.
std::vector<v1::Layout> From(const Workload& work, const v1::Layout& first) {
  std::vector<v1::Layout> layouts = {first};
  if (!first.recompute_activations()) layouts.emplace_back(first).set_recompute_activations(true);
  if (first.sharding() != "full") {
    for (v1::Layout each : std::vector(layouts)) {
      each.set_sharding("full");
      layouts.push_back(each);
    }
  }
  const v1::TrainingSpec& training = work.spec.training();
  if (work.compute_capability == 0 || (training.has_offload() && training.offload() != "auto")) {
    return layouts;
  }
  if (first.offload().empty()) layouts.push_back(Offloading(first, "optimizer"));
  if (first.offload() != "all") layouts.push_back(Offloading(first, "all"));
  return layouts;
}

// The host's memory bounds only the offload that the user has not asked for.
bool HostAllows(const Workload& work, const v1::Layout& layout, const Budget& budget) {
  return layout.offload() == work.spec.training().offload() ||
         budget.HasHostRoomFor(EstimateHostBytes(work, layout));
}

bool Fits(const Workload& work, const v1::Layout& layout, const Budget& budget) {
  return PlannedBytes(work, layout) <= budget.device_bytes && HostAllows(work, layout, budget);
}

std::optional<v1::Layout> LargestThatFits(const Workload& work, const v1::Layout& layout,
                                          int32_t most, const Budget& budget) {
  const auto fits = [&](int32_t rows) { return Fits(work, WithMicroBatch(layout, rows), budget); };
  // The largest is tried by itself: one pass keeps no whole gradients, so it may fit where two do
  // not.
  if (fits(most)) return WithMicroBatch(layout, most);
  if (!fits(1)) return std::nullopt;
  int32_t fitting = 1;
  for (int32_t too_large = most; too_large - fitting > 1;) {
    const int32_t middle = (fitting + too_large) / 2;
    (fits(middle) ? fitting : too_large) = middle;
  }
  return WithMicroBatch(layout, fitting);
}

}  // namespace

int64_t MemoryBudget(const v1::JobSpec& spec, bool on_cuda, int64_t device_bytes) {
  // A CPU slot leaves half to the machine's other work.
  const int64_t usable =
      on_cuda ? std::max(device_bytes - kCudaOverheadBytes, device_bytes / 2) : device_bytes / 2;
  const int64_t limit = MemoryLimitBytes(spec);
  if (limit == 0) return usable;
  return on_cuda && usable > 0 ? std::min(limit, usable) : limit;
}

v1::Sizing::Estimate EstimateOf(const Workload& work, const v1::Layout& layout) {
  v1::Sizing::Estimate estimate;
  *estimate.mutable_layout() = layout;
  estimate.set_bytes(EstimatePeakBytes(work, layout));
  estimate.set_host_bytes(EstimateHostBytes(work, layout));
  return estimate;
}

v1::Layout ChooseLayout(const Workload& work, const Budget& budget) {
  const v1::TrainingSpec& training = work.spec.training();
  const v1::Layout first = AsSpecified(work);
  std::vector<v1::Layout> layouts = From(work, first);
  const auto is_as_specified = [&](const v1::Layout& each) {
    return each.recompute_activations() == first.recompute_activations() &&
           each.offload() == first.offload() &&
           (each.sharding() == first.sharding() || training.sharding() == "auto");
  };
  const auto others = std::ranges::stable_partition(layouts, is_as_specified).begin();
  const int32_t most = training.has_micro_batch_size()
                           ? training.micro_batch_size()
                           : RowsOnARank(work.spec, std::max(work.plan.train().rows(),
                                                             work.plan.validation().rows()));

  // The estimate is for the longest rows, which may never meet in one micro-batch.
  const bool is_given = training.micro_batch_size() > 1 || budget.device_bytes == 0;
  v1::Layout given;
  if (is_given) {
    for (const v1::Layout& each : std::ranges::subrange(layouts.begin(), others)) {
      given = WithMicroBatch(each, std::max(1, training.micro_batch_size()));
      if (Fits(work, given, budget)) return given;
    }
    if (RestingBytes(work, given) <= budget.device_bytes) return given;
  }
  for (v1::Layout& each : layouts) {
    if (const auto found = LargestThatFits(work, each, most, budget)) return *found;
    each.set_micro_batch_size(1);
  }
  if (is_given) return given;
  std::erase_if(layouts, [&](const v1::Layout& each) { return !HostAllows(work, each, budget); });
  return std::ranges::min(layouts, {},
                          [&](const v1::Layout& each) { return EstimatePeakBytes(work, each); });
}

v1::Sizing SizeUp(const Workload& work, const v1::Layout& layout, const Budget& budget) {
  // Evaluation has a micro-batch of its own to shrink.
  v1::Plan without_validation = work.plan;
  without_validation.clear_validation();
  const Workload training{work.model, work.spec, without_validation, work.compute_capability};
  v1::Sizing sizing;
  *sizing.mutable_present() = EstimateOf(training, layout);
  sizing.set_resting_bytes(RestingBytes(training, layout));
  sizing.set_budget_bytes(budget.device_bytes);
  sizing.set_evaluation_rows(
      std::min(EvaluationMicroBatch(layout),
               std::max<int32_t>(RowsOnARank(work.spec, work.plan.validation().rows()),
                                 work.plan.prompts().prompts_size())));
  const auto add = [&](const v1::Layout& each) {
    if (HostAllows(training, each, budget)) *sizing.add_fallbacks() = EstimateOf(training, each);
  };
  const int32_t most =
      std::min(layout.micro_batch_size(), RowsOnARank(work.spec, work.plan.train().rows()));
  for (bool is_present = true; const v1::Layout& each : From(work, layout)) {
    if (!std::exchange(is_present, false)) add(each);
    for (int32_t rows = most; rows > 1;) add(WithMicroBatch(each, rows = (rows + 1) / 2));
  }
  return sizing;
}

std::string WhyNoRoomForSnapshots(const v1::Plan& plan, int ranks, int64_t offloaded_bytes,
                                  bool in_place, const Budget& budget) {
  const int64_t more = SnapshotBytesPerRank(plan.checkpoint_bytes(), ranks) / (in_place ? 2 : 1);
  if (offloaded_bytes == 0 || budget.HasHostRoomFor(offloaded_bytes + more)) return "";
  return absl::StrCat("a rank needs ", FormatBytes(more), " for them, and offloads ",
                      FormatBytes(offloaded_bytes), " of the ", FormatBytes(budget.host_bytes),
                      " that it may take of the host");
}

int64_t RoomToGoBack(const Workload& work, const v1::Layout::Crowded& crowded,
                     const Budget& budget) {
  return std::min(budget.device_bytes, std::max(PlannedBytes(work, crowded.before()),
                                                ClearlyMoreThan(crowded.room_bytes())));
}

}  // namespace ballast
