#pragma once

#include <string>
#include <vector>

#include "ballast/v1/spec.pb.h"
#include "common/base/files.h"

namespace ballast {

// Reads a job file, applies the --set overrides, makes paths absolute, fills in
// defaults and checks the result. Paths start at the file's folder, or for an
// override at the current one. Errors name the file and line.
absl::StatusOr<v1::JobSpec> LoadJobFile(const Path& file,
                                        const std::vector<std::string>& overrides);

// The same, starting from the spec of an existing job.
absl::StatusOr<v1::JobSpec> ChangeSpec(v1::JobSpec spec, const std::vector<std::string>& overrides);

// A job file that reads back as `spec`.
std::string SpecAsYaml(const v1::JobSpec& spec);

}  // namespace ballast
