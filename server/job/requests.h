// What users ask of a job.
#pragma once

#include "ballast/v1/coordinator.pb.h"
#include "common/remote/inputs.h"
#include "server/job/edit.h"

namespace ballast {

void SubmitJob(JobEdit& edit);
absl::Status PauseJob(JobEdit& edit);
absl::Status CancelJob(JobEdit& edit);
absl::Status ResumeJob(JobEdit& edit, const v1::ResumeJobRequest& request);
// Forgets the checkpoints of a stopped job, whose folder the caller then deletes.
absl::Status DropFiles(JobEdit& edit);
// Keeps those that the job's spec names.
void TakeUploads(JobEdit& edit, const Uploads& uploads);
void TakeEnvironment(JobEdit& edit, const v1::Environment& environment);

}  // namespace ballast
