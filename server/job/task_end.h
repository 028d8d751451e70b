// A task has a part on each of its nodes, and ends when all of them have.
#pragma once

#include "server/job/edit.h"

namespace ballast {

void EndOnNode(JobEdit& edit, const std::string& node, const v1::Report::Ended& ended);
// With `cut_off`, its ranks may live on there.
void LoseNode(JobEdit& edit, const std::string& node, const std::string& detail, bool cut_off);

}  // namespace ballast
