// What a job's record means for its node.
#pragma once

#include <string>

#include "ballast/v1/store.pb.h"

namespace ballast {

// What the job's node should be running. The job must have a task.
v1::Task TaskOf(const v1::JobRecord& record, const std::string& cache_folder);

// The node that holds the job's snapshot between tasks; empty if it has none.
std::string SnapshotNode(const v1::JobRecord& record);

}  // namespace ballast
