#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace ballast {

// Rewrites the valid YAML and JSON that yaml-cpp refuses, keeping line numbers,
// and names the slips for which its own messages mislead. Errors begin with `name`.
absl::StatusOr<std::string> CleanYamlText(const std::string& text, const std::string& name);

}  // namespace ballast
