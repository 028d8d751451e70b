#pragma once

#include "client/cli/client.h"
#include "common/remote/inputs.h"

namespace ballast {

// Adds to `uploads` the files that the request's spec names, and that are here but not seen by the
// nodes; client/python/ballast/_uploads.py makes the same trees. The local service sees all, so
// there it refuses those that are missing.
absl::Status ProvideInputs(Client& client, const v1::ListInputsRequest& request, Uploads& uploads);

}  // namespace ballast
