#pragma once

#include "client/cli/client.h"
#include "common/remote/inputs.h"

namespace ballast {

// Uploads the files that the request's spec names, and that are here but not seen by the nodes.
// client/python/ballast/_uploads.py makes the same trees.
absl::StatusOr<Uploads> UploadInputs(Client& client, const v1::ListInputsRequest& request);

}  // namespace ballast
