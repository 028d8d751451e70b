// Starts a job's tasks, and asks them to end.
#pragma once

#include "server/job/edit.h"
#include "server/scheduler/packing.h"

namespace ballast {

void StartPreparation(JobEdit& edit, const std::string& node);
// `address` is that of the first share's node.
void StartAttempt(JobEdit& edit, const std::vector<Share>& shares, const std::string& address);
// Turns the job's snapshot into a checkpoint, or drops it if there is one already.
void SaveSnapshot(JobEdit& edit);

// Has the attempt save and stop, unless the save fails.
void AskToYield(JobEdit& edit, v1::Attempt::Cause cause, const std::string& reason);
// Heads for PAUSED or CANCELLED, by way of the end of the job's task.
void AskToEnd(JobEdit& edit, const Transition& stop);
// Stops a job that has no task, after one try at saving its snapshot.
void StopJob(JobEdit& edit, const Transition& stop);

// To the nodes of the job's task.
void ResendOrders(JobEdit& edit);
// Takes the task that has ended off the record.
Running ReleaseTask(JobEdit& edit);

}  // namespace ballast
