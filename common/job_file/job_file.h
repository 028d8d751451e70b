#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ballast/v1/coordinator.pb.h"
#include "common/base/files.h"

namespace ballast {

// Reads a job file, applies the overrides and makes paths absolute, as coordinator.proto says.
// It touches no file.
absl::StatusOr<v1::ParseJobResponse> ParseJob(const v1::ParseJobRequest& request);

// What follows ParseJob: the defaults and the checks of values. `file` is for messages, and
// `exists` tells a model's folder from a name on the hub.
using PathTest = std::function<bool(const Path&)>;
absl::StatusOr<v1::JobSpec> CompleteJob(v1::ParseJobResponse parsed, const std::string& file,
                                        const PathTest& exists);
// Likewise for each trial. It fills in the specs and the settings.
absl::StatusOr<v1::CreateSweepRequest> CompleteTrials(const v1::ParseJobResponse& parsed,
                                                      const std::string& file,
                                                      const PathTest& exists);

// ParseJob on this machine's files, then CompleteJob.
absl::StatusOr<v1::JobSpec> LoadJobFile(const Path& file,
                                        const std::vector<std::string>& overrides);
// Likewise, for a file with a `sweep`. NOT_FOUND if it has none.
absl::StatusOr<v1::CreateSweepRequest> LoadSweepFile(const Path& file,
                                                     const std::vector<std::string>& overrides);

// As LoadJobFile, starting from the spec of an existing job.
absl::StatusOr<v1::JobSpec> ChangeSpec(v1::JobSpec spec, const std::vector<std::string>& overrides);

// Of "path.to.field=VALUE".
std::string_view FieldOf(std::string_view assignment);

// A job file that reads back as `spec`.
std::string SpecAsYaml(const v1::JobSpec& spec);

}  // namespace ballast
