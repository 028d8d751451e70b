// An uploaded workdir lies in the job's lasting folder, so what a script writes beside its code
// lasts.
#pragma once

#include <vector>

#include "common/base/files.h"

namespace ballast {

inline Path UploadedWorkdir(const Path& lasting) { return lasting / "workdir"; }

// Copies in what it lacks of the tree in `code`, whose name is its hash. Files that the script has
// changed stay, unless the tree is another than last time. Returns those that were added, by their
// paths from `lasting`.
absl::StatusOr<std::vector<std::string>> FillWorkdir(const Path& code, const Path& lasting);

}  // namespace ballast
