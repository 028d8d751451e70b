#include "common/job/memory_advice.h"

#include <algorithm>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/units.h"

namespace ballast {

std::string LayoutChanges(const v1::Layout& from, const v1::Layout& to) {
  std::vector<std::string> changes;
  if (from.micro_batch_size() != to.micro_batch_size()) {
    changes.push_back(
        absl::StrCat("micro-batch ", from.micro_batch_size(), " -> ", to.micro_batch_size()));
  }
  if (from.recompute_activations() != to.recompute_activations())
    changes.emplace_back("recomputed activations");
  if (from.sharding() != to.sharding()) changes.emplace_back("full sharding");
  if (from.offload() != to.offload()) {
    changes.emplace_back(to.offload() == "all" ? "the optimizer, weights and activations offloaded"
                                               : "the optimizer offloaded");
  }
  return absl::StrJoin(changes, " and ");
}

std::string DescribeRemedies(const google::protobuf::RepeatedPtrField<v1::Remedy>& remedies,
                             int64_t limit_bytes, bool exists) {
  if (remedies.empty()) return "It needs more memory, or a smaller model.";
  const auto fits = [&](const v1::Remedy& remedy) { return remedy.bytes() <= limit_bytes; };
  const bool any_fits = std::ranges::any_of(remedies, fits);
  std::string text = any_fits ? "Each of these would fit:" : "These come nearer:";
  for (const v1::Remedy& remedy : remedies) {
    if (any_fits && !fits(remedy)) continue;
    const bool by_resume = exists && !remedy.setting().empty();
    const bool by_new_job = exists && !by_resume && absl::StrContains(remedy.line(), ": ");
    absl::StrAppend(&text, "\n  ", by_resume ? "resume --set " + remedy.setting() : remedy.line(),
                    by_new_job ? ", in a new job (" : " (", FormatBytes(remedy.bytes()), " a rank");
    if (remedy.host_bytes() > 0) {
      absl::StrAppend(&text, ", and ", FormatBytes(remedy.host_bytes()), " of host memory");
    }
    text += ")";
  }
  return text;
}

}  // namespace ballast
