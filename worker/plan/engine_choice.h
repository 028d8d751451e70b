#pragma once

#include "absl/status/status.h"
#include "ballast/v1/plan.pb.h"

namespace ballast {

// By training.engine. Sets the source's engine_reason and, for transformers, its module. The
// source's configs must have been read, and its files listed.
absl::Status ChooseEngine(const v1::JobSpec& spec, v1::ModelSource& source);

}  // namespace ballast
