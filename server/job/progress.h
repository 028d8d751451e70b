// A job's step, its step rows, and what its faults have cost.
#pragma once

#include "server/job/edit.h"

namespace ballast {

void RecordProgress(JobEdit& edit, const v1::RankReport::Progress& progress);
void RefreshResults(JobEdit& edit);
void AdoptState(JobEdit& edit, const v1::TrainState& state);
// As AdoptState, at the last fault's cost.
void GoBackTo(JobEdit& edit, const v1::TrainState& state);
void DiscardLaterRows(JobEdit& edit);
// Goes back to the snapshot if there is one, else to the newest checkpoint.
void Rewind(JobEdit& edit);
// Adds the time since the last step to what the last fault has cost.
void ChargeUntil(JobEdit& edit, absl::Time time);

}  // namespace ballast
