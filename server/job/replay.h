// The settings that a job's steps were made with, and the steps at which its attempts must stop.
//
// Rounding depends on the layout and the ranks as well as on the spec. So a fork repeats each run
// of its parent's steps with the settings that it had, and saves a checkpoint at the end of each.
#pragma once

#include "server/job/edit.h"

namespace ballast {

// What its next attempt runs with.
inline const v1::JobSpec& SpecToRun(const v1::JobRecord& record) {
  return record.has_replay() ? record.replay().spec() : record.job().spec();
}
// The layout of the job's own settings, which waits during a replay.
inline v1::Layout& OwnLayout(v1::JobRecord& record) {
  return record.has_replay() ? *record.mutable_own_layout() : *record.mutable_layout();
}

// Whether a layout that was chosen for one spec cannot be kept. Another would round differently.
bool NeedsNewLayout(const v1::JobSpec& before, const v1::JobSpec& after);

// For all its steps, oldest first.
std::vector<v1::Settings> SettingsOf(Store& store, const v1::JobRecord& record);
// Call as an attempt begins to train.
void RecordSettings(JobEdit& edit);
// Between tasks: takes up the settings for the steps after the newest checkpoint.
void FollowReplay(JobEdit& edit);
// Warns if the replay has not come out as the parent did.
void CheckReplayedStep(JobEdit& edit, const v1::Step& step);

// Where halving wants the job next; 0 if nowhere.
int PauseStep(const v1::JobRecord& record);
inline bool HasReachedPauseStep(const v1::JobRecord& record) {
  return PauseStep(record) > 0 && record.last_checkpoint_step() >= PauseStep(record);
}
// For the attempt that is starting.
void ChooseStopStep(JobEdit& edit);

}  // namespace ballast
