// Brings a job's record into line with its folder.
#pragma once

#include "server/job/edit.h"
#include "server/storage/search.h"

namespace ballast {

void MoveFolder(JobEdit& edit, const Path& folder);
void Reconcile(JobEdit& edit, const Findings& findings);

}  // namespace ballast
