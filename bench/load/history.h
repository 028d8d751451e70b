#pragma once

#include "common/base/files.h"

namespace ballast {

// Prints how long pages of 50 jobs take, by filter, among 100,000 jobs and among `many`.
void MeasureHistory(const Path& folder, int many);

}  // namespace ballast
