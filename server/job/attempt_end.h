// Records why an attempt has ended, and carries out the recovery.
#pragma once

#include "server/job/edit.h"

namespace ballast {

// The task's outcome must be complete.
void EndAttempt(JobEdit& edit);
// No task starts until the job's folder can be read, and a back-off has passed.
void AwaitStorage(JobEdit& edit);

}  // namespace ballast
