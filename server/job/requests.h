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
absl::Status LabelJob(JobEdit& edit, const v1::LabelJobRequest& request);
// Forgets the checkpoints of a stopped job, whose folder the caller then deletes.
absl::Status DropFiles(JobEdit& edit);
// Whether the job must be prepared again to go on with that spec.
bool NeedsNewPlan(const v1::JobRecord& record, const v1::JobSpec& spec);
// Records how the job's spec differs from `before`, with which it made the steps up to `step`.
// `rows` is 0 if the number of training rows is unknown.
void NoteChanges(JobEdit& edit, v1::JobSpec before, int step, int64_t rows);

// Keeps those that the job's spec names.
void TakeUploads(JobEdit& edit, const Uploads& uploads);
void TakeEnvironment(JobEdit& edit, const v1::Environment& environment);

}  // namespace ballast
