// Brings a job's results to a machine that need not see the storage.
#pragma once

#include "client/cli/client.h"

namespace ballast {

// Returns a folder from which ballast-trainer can export the checkpoint: its own if all that it
// needs is in place, and else one in `scratch`. With `whole_model`, that includes the base's files
// where the checkpoint does not replace them.
absl::StatusOr<Path> FetchForExport(Client& client, const v1::Job& job,
                                    const v1::Checkpoint& checkpoint, bool whole_model,
                                    const Path& scratch);

// A command's files: `to`/lasting, and `to`/checkpoint if one is given.
absl::Status FetchCommandFiles(Client& client, const v1::Job& job,
                               const std::optional<v1::Checkpoint>& checkpoint, const Path& to);

}  // namespace ballast
