#pragma once

#include "server/core/core.h"

namespace ballast {

// The text that a step trained on, from the job's token files. For gRPC and for the web page alike.
absl::Status PageOfRows(Core& core, const v1::ListRowsRequest& request,
                        v1::ListRowsResponse& response);

}  // namespace ballast
