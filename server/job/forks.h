// Jobs that begin with something of another's: its steps, its preparation, or its model.
#pragma once

#include "server/job/edit.h"

namespace ballast {

// Whether a job with that spec can go on from that step of `parent`.
absl::Status CheckFork(Store& store, const v1::JobRecord& parent, int step,
                       const v1::JobSpec& spec);

// Has a job that is not prepared take the parent's plan, and its state and history at that step.
void StartFrom(JobEdit& edit, const v1::JobRecord& parent, int step);
// The same for a user's fork, which has passed CheckFork.
void Fork(JobEdit& edit, const v1::JobRecord& parent, int step);

// Replaces the names in `after` and model.job by ids.
absl::Status ResolveAfter(Store& store, v1::JobSpec& spec);
// The state that a held job goes to, or stays in; `awaited` is null if it has been deleted.
Transition AfterWaitingFor(const v1::JobRecord* awaited, const v1::JobSpec& spec);
// Lets a held job go, now that `awaited` has succeeded.
void StartAfter(JobEdit& edit, const v1::JobRecord& awaited);

}  // namespace ballast
