// checkpoint.resume_from: another job's checkpoint becomes this job's first. Whatever is
// wrong with it is INVALID_ARGUMENT, and names the field.
#pragma once

#include "absl/status/statusor.h"
#include "ballast/v1/manifest.pb.h"

namespace ballast {

absl::StatusOr<v1::Manifest> OpenResumeSource(const v1::JobSpec& spec);

// Refuses what a resume would refuse. Files may have moved, so they are compared by content.
absl::Status CheckResumeSource(const v1::Manifest& source, const v1::PlanRequest& request,
                               const v1::Plan& plan);

absl::StatusOr<v1::SavedCheckpoint> ImportCheckpoint(const v1::Manifest& source,
                                                     const v1::PlanRequest& request,
                                                     const v1::Plan& plan);

}  // namespace ballast
