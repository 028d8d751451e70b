#pragma once

#include <optional>
#include <string>

#include "ballast/v1/agent.pb.h"

namespace ballast {

struct Diagnosis {
  v1::Attempt::Cause cause = v1::Attempt::CAUSE_UNSPECIFIED;
  std::optional<int> culprit_rank;
  // Shown to the operator word for word.
  std::string detail;
  // The exit that the cause was read from, if there is one.
  v1::RankExit exit = {};
  // The fault was a node's alone, and that node takes no more work.
  bool node_set_aside = false;
};

// Picks the first cause of an attempt's end, and not its consequences on the other
// ranks. `order` is what the server had asked for, and `step` the last step that
// was reported. Pure.
Diagnosis Diagnose(const v1::Report::Ended& ended, v1::Task::Order order, int step);

}  // namespace ballast
