#pragma once

#include <optional>
#include <string>

#include "ballast/v1/store.pb.h"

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
  // The node that it counts against, if any.
  std::string faulty_node = {};
  // Where the culprit ran.
  std::string node = {};
};

// What the server knows of an attempt, besides its exits.
struct AttemptFacts {
  v1::Task::Order order = v1::Task::RUN;
  int start_step = 0;
  // The last that was reported.
  int step = 0;
  // Otherwise it has said nothing at all, and the steps mean nothing.
  bool reports = true;
  // A rank may then stop of its own accord, and counts no collectives.
  bool runs_user_code = false;
};

// Picks the first cause of an attempt's end, and not its consequences on the other ranks. Pure.
Diagnosis Diagnose(const v1::Report::Ended& ended, const AttemptFacts& attempt);
// The same for the record's task, with its nodes' faults and the server's own reasons.
Diagnosis DiagnoseAttempt(const v1::JobRecord& record);

// Whether any rank was sent SIGTERM, to stop it.
bool WasSignalled(const v1::Report::Ended& ended);

}  // namespace ballast
