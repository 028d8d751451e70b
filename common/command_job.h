// What the programs must agree on about a job that runs its user's own command.
#pragma once

#include <string_view>

#include "ballast/v1/records.pb.h"
#include "common/environment.h"
#include "common/files.h"

namespace ballast {

inline bool IsCommand(const v1::JobSpec& spec) { return !spec.command().empty(); }

// Whether it is a command that has reported no steps, so that its step of 0 means nothing.
inline bool IsSilentCommand(const v1::Job& job) {
  return IsCommand(job.spec()) && job.step() == 0 && job.total_steps() == 0;
}

// The script's own, for all attempts.
inline Path LastingFolder(const Path& job_folder) { return job_folder / "lasting"; }

inline Path WorkdirOf(const v1::JobSpec& spec, const Path& job_folder) {
  return spec.has_workdir() ? Path(spec.workdir()) : LastingFolder(job_folder);
}

// Whether `env` may not set this variable.
bool IsSetByBallast(std::string_view variable);

// The program in the command that would start ranks of its own, such as torchrun; else empty.
std::string LauncherIn(const v1::JobSpec& spec);

// Keeps env's names, and replaces its values, which may be secrets.
void HideEnv(v1::JobSpec& spec);

// The file that the command runs when it starts in `workdir`. A bare name is looked for on env's
// PATH, else on that of `inherited`. INVALID_ARGUMENT names the folder or program that is missing.
absl::StatusOr<Path> FindProgram(const v1::JobSpec& spec, const Path& workdir,
                                 const Environment& inherited);

}  // namespace ballast
