#pragma once

#include "worker/agent/staging/stage_in.h"

namespace ballast {

// Turns a plan that was made here into one for any node: uploads what it reads that others could
// not find, and gives its paths the names that people know.
absl::StatusOr<v1::Plan> UploadPlan(v1::Plan plan, const StagedTask& staged,
                                    const NodeStorage& storage, const Meter& meter);

}  // namespace ballast
