// What agents report about a job's task.
#pragma once

#include "server/job/edit.h"

namespace ballast {

void ApplyReport(JobEdit& edit, const std::string& node, const v1::Report& report);

}  // namespace ballast
