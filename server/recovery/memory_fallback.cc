#include "server/recovery/memory_fallback.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "common/base/units.h"
#include "common/job/memory_advice.h"

namespace ballast {
namespace {

using Estimate = v1::Sizing::Estimate;

// `needed` is 0 if the failure gave no numbers.
MemoryFallback NoLayoutFits(std::string_view what, int64_t needed, int64_t estimate, int64_t limit,
                            std::string_view advice) {
  const std::string numbers =
      limit > 0 ? absl::StrCat("a rank needs about ", FormatBytes(std::max(needed, estimate)),
                               " and has ", FormatBytes(limit))
                : absl::StrCat("a rank's tensors need about ", FormatBytes(estimate),
                               ", and there was less");
  return {.layout = {},
          .reason = absl::StrCat("No smaller ", what, " can help: ", numbers, ". ", advice)};
}

MemoryFallback ForEvaluation(const v1::RankFailure::Memory& memory, const v1::Sizing& sizing) {
  const int64_t needed = memory.in_use_bytes() + memory.asked_bytes();
  const int before = sizing.evaluation_rows();
  if (before <= 1) {
    const v1::Layout& present = sizing.present().layout();
    for (const Estimate& fallback : sizing.fallbacks()) {
      if (needed == 0 || fallback.layout().offload() == present.offload()) continue;
      return {.layout = fallback.layout(), .reason = LayoutChanges(present, fallback.layout())};
    }
    return NoLayoutFits(
        "evaluation batch", needed, sizing.resting_bytes(), memory.limit_bytes(),
        "Resume it with shorter validation rows, full sharding, or more ranks or memory.");
  }
  // At the very best, all but the resting state shrinks with the rows.
  const int64_t per_row = (needed - sizing.resting_bytes()) / before;
  int rows = (before + 1) / 2;
  while (rows > 1 && needed > 0 &&
         sizing.resting_bytes() + (rows * per_row) > memory.limit_bytes()) {
    rows = (rows + 1) / 2;
  }
  v1::Layout layout = sizing.present().layout();
  layout.set_evaluation_micro_batch_size(rows);
  return {.layout = layout,
          .reason = absl::StrCat("evaluation's micro-batch ", before, " -> ", rows)};
}

MemoryFallback ForTraining(const v1::RankFailure::Memory& memory, const v1::Sizing& sizing) {
  const Estimate& present = sizing.present();
  const int64_t needed = memory.in_use_bytes() + memory.asked_bytes();
  // Whatever the estimate missed this time, it will miss on every fallback.
  const int64_t missed = std::max<int64_t>(0, needed - present.bytes());
  // With no numbers, all that is known is that a fallback must save something worth a restart.
  const int64_t room = needed > 0 ? std::min(memory.limit_bytes() - missed, present.bytes() - 1)
                                  : present.bytes() / 10 * 9;
  // Nor is it known that it was not the host that ran out.
  auto fallbacks = sizing.fallbacks() | std::views::filter([&](const Estimate& each) {
                     return needed > 0 || each.host_bytes() <= present.host_bytes();
                   });
  int64_t least = present.bytes();
  for (const Estimate& fallback : fallbacks) least = std::min(least, fallback.bytes());
  // The estimate is for the longest rows, so the smallest is worth a try even if it seems too
  // large.
  const int64_t target = std::max(room, least + (least / 100));
  const auto fallback =
      std::ranges::find_if(fallbacks, [&](const Estimate& each) { return each.bytes() <= target; });
  const bool is_last = present.bytes() <= target || fallback == fallbacks.end();
  const bool hopeless = needed > 0 && sizing.resting_bytes() > memory.limit_bytes() &&
                        (is_last || fallback->layout().offload() == present.layout().offload());
  if (hopeless || is_last) {
    return NoLayoutFits("layout", hopeless ? 0 : needed, least + missed, memory.limit_bytes(),
                        DescribeRemedies(sizing.remedies(), room, /*exists=*/true));
  }
  return {.layout = fallback->layout(),
          .reason = LayoutChanges(present.layout(), fallback->layout())};
}

}  // namespace

MemoryFallback NextFallback(const v1::RankExit& exit, const v1::Sizing& sizing) {
  const v1::RankFailure::Memory& memory = exit.failure().memory();
  MemoryFallback next = exit.phase() == v1::Attempt::EVALUATING ? ForEvaluation(memory, sizing)
                                                                : ForTraining(memory, sizing);
  next.crowded = IsCrowded(memory.limit_bytes(), sizing.budget_bytes());
  if (!next.layout) return next;
  if (!next.crowded) {
    next.layout->clear_crowded();
    return next;
  }
  v1::Layout::Crowded& crowded = *next.layout->mutable_crowded();
  if (!crowded.node().empty()) crowded.clear_room_bytes();
  crowded.clear_node();
  if (!crowded.has_before()) *crowded.mutable_before() = sizing.present().layout();
  crowded.set_room_bytes(std::max(crowded.room_bytes(), memory.limit_bytes()));
  return next;
}

}  // namespace ballast
