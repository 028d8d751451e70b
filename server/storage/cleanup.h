#pragma once

#include <string>
#include <vector>

#include "server/store/store.h"

namespace ballast {

// Deletes the checkpoints that the record has discarded, and saves that an ended task never
// finished. A whole checkpoint that the database does not know is left alone. The two arguments
// come from one view of the database, which may be out of date. Returns the discarded paths that
// are gone.
std::vector<std::string> CleanUpCheckpoints(const v1::JobRecord& record,
                                            const std::vector<StoredCheckpoint>& listed);

}  // namespace ballast
