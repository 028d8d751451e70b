#pragma once

#include <optional>
#include <string>

#include "ballast/v1/agent.pb.h"

namespace ballast {

struct MemoryFallback {
  // Absent when none is left that can help.
  std::optional<v1::Layout> layout;
  // What changes, as "micro-batch 8 -> 4"; or why nothing can, as a sentence.
  std::string reason;
  // Another process held memory that the rank could otherwise have had.
  bool crowded = false;
};

// The fastest layout that may fit, after `exit` ran out of memory with the one in
// `sizing`. Pure.
MemoryFallback NextFallback(const v1::RankExit& exit, const v1::Sizing& sizing);

}  // namespace ballast
