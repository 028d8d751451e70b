#pragma once

#include "server/recovery/diagnosis.h"

namespace ballast {

// What the server knows of a command's attempt.
struct CommandAttempt {
  v1::Task::Order order = v1::Task::RUN;
  int start_step = 0;
  int step = 0;
  // Its script said that it had started, so the steps mean something.
  bool reports = false;
};

// As Diagnose, for a command, which may have said nothing at all. Pure.
Diagnosis DiagnoseCommand(const v1::Report::Ended& ended, const CommandAttempt& attempt);

// Whether any rank was sent SIGTERM, to stop it.
bool WasSignalled(const v1::Report::Ended& ended);

}  // namespace ballast
