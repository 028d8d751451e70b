#include "server/recovery/memory_fallback.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/units.h"

namespace ballast {
namespace {

using Estimate = v1::Sizing::Estimate;

std::string Changes(const v1::Layout& from, const v1::Layout& to) {
  std::vector<std::string> changes;
  if (from.micro_batch_size() != to.micro_batch_size()) {
    changes.push_back(
        absl::StrCat("micro-batch ", from.micro_batch_size(), " -> ", to.micro_batch_size()));
  }
  if (from.recompute_activations() != to.recompute_activations())
    changes.emplace_back("recomputed activations");
  if (from.sharding() != to.sharding()) changes.emplace_back("full sharding");
  return absl::StrJoin(changes, " and ");
}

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
  int64_t least = present.bytes();
  for (const Estimate& fallback : sizing.fallbacks()) least = std::min(least, fallback.bytes());
  // The estimate is for the longest rows, so the smallest is worth a try even if it seems too
  // large.
  const int64_t target = std::max(room, least + (least / 100));
  const auto fallback = std::ranges::find_if(
      sizing.fallbacks(), [&](const Estimate& each) { return each.bytes() <= target; });
  const bool hopeless = needed > 0 && sizing.resting_bytes() > memory.limit_bytes();
  if (hopeless || present.bytes() <= target || fallback == sizing.fallbacks().end()) {
    return NoLayoutFits(
        "layout", hopeless ? 0 : needed, least + missed, memory.limit_bytes(),
        "Resume it with more ranks or memory, or submit it with adamw_8bit, LoRA or shorter rows.");
  }
  return {.layout = fallback->layout(), .reason = Changes(present.layout(), fallback->layout())};
}

}  // namespace

MemoryFallback NextFallback(const v1::RankExit& exit, const v1::Sizing& sizing) {
  const v1::RankFailure::Memory& memory = exit.failure().memory();
  return exit.phase() == v1::Attempt::EVALUATING ? ForEvaluation(memory, sizing)
                                                 : ForTraining(memory, sizing);
}

}  // namespace ballast
