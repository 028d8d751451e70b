#pragma once

#include "server/core/core.h"

namespace ballast {

// For gRPC and for the web page alike. It shows nobody's secrets.
absl::Status Compare(Core& core, const v1::CompareJobsRequest& request, v1::Comparison& response);

}  // namespace ballast
