#pragma once

#include <vector>

#include "common/base/files.h"

namespace ballast {

// What is uploaded of a workdir, by the paths from it: all but .git, what the .gitignore files of
// its repository exclude, and what its own .ballastignore does. It stops just past `most`.
absl::StatusOr<std::vector<std::string>> ListCode(const Path& workdir, size_t most);

}  // namespace ballast
