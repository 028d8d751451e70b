// What the programs must agree on about a job that runs its user's own command.
#pragma once

#include <string_view>

#include "ballast/v1/records.pb.h"
#include "common/base/files.h"
#include "common/job/environment.h"

namespace ballast {

// For reading and checking a spec. Elsewhere, see AbilitiesOf.
inline bool IsCommand(const v1::JobSpec& spec) { return !spec.command().empty(); }

// The script's own, for all attempts.
inline Path LastingFolder(const Path& job_folder) { return job_folder / "lasting"; }

inline Path WorkdirOf(const v1::JobSpec& spec, const Path& job_folder) {
  return spec.has_workdir() ? Path(spec.workdir()) : LastingFolder(job_folder);
}

// Whether `env` may not set this variable.
bool IsSetByBallast(std::string_view variable);

// The program in the command that would start ranks of its own, such as torchrun; else empty.
std::string LauncherIn(const v1::JobSpec& spec);

// The file that the command runs when it starts in `workdir`. A bare name is looked for on env's
// PATH, else on that of `inherited`. INVALID_ARGUMENT names the folder or program that is missing.
absl::StatusOr<Path> FindProgram(const v1::JobSpec& spec, const Path& workdir,
                                 const Environment& inherited);

}  // namespace ballast
