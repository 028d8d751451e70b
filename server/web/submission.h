#pragma once

#include "ballast/v1/web.pb.h"
#include "server/web/services.h"

namespace ballast {

// Does for a browser what `ballast submit` and `ballast sweep` do: reads the job file, says which
// files to upload, and once they are up, queues the job or the sweep.
absl::Status Submit(const Services& services, const v1::Token& caller,
                    const v1::SubmitRequest& request, v1::SubmitResponse& response);

}  // namespace ballast
