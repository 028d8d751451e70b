// A job's states, and which follows which. Pure. docs/code-tour.md draws them.
//
// Invariants: a job has at most one task, and only that task's reports count.
// SUCCEEDED and PAUSED mean that the job's step is its newest checkpoint's and
// that it holds nothing; of a command, only the last. An attempt begins by discarding
// all later history. A snapshot on record is never older than the newest checkpoint.
// After any task whose reports may be incomplete, the job's folder is searched before the next
// attempt. Only a checkpoint that has been discarded is ever deleted.
#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "ballast/v1/store.pb.h"

namespace ballast {

using Running = v1::JobRecord::Running;

// What the server does with a job next. Users see the coarser Job.State.
enum class Stage : uint8_t {
  kStopped,
  kPreparing,
  kTraining,
  // Its snapshot is being saved, and then it stops.
  kSavingToStop,
  // It pauses once its folder has been searched, or its snapshot can be saved.
  kPausing,
  // It keeps no slots from other jobs meanwhile.
  kAwaitingStorage,
  // Until another job has got far enough.
  kHeld,
  kAwaitingPreparation,
  kAwaitingSlots,
};
Stage StageOf(const v1::JobRecord& record, absl::Time now);
bool IsBackingOff(const v1::JobRecord& record, absl::Time now);

// The state to enter. `reason` is shown to the operator word for word.
struct Transition {
  v1::Job::State state = v1::Job::STATE_UNSPECIFIED;
  std::string reason = {};
};
inline Transition Queued() { return {.state = v1::Job::QUEUED, .reason = "Waiting for its turn."}; }

// FAILED_PRECONDITION, because of the job's state.
absl::Status NotNow(const v1::Job& job, std::string_view consequence);
// Where a user's request leads once the job's task has ended; none if the job is there already.
absl::StatusOr<std::optional<Transition>> OnPause(const v1::JobRecord& record);
absl::StatusOr<std::optional<Transition>> OnCancel(const v1::JobRecord& record);

struct PreparationEnd {
  Transition next;
  bool has_plan = false;
  // Why it is to be tried again after a back-off; empty if it is not.
  std::string retry = {};
};
// These two take the record with its task, whose outcome is complete.
PreparationEnd AfterPreparation(const v1::JobRecord& record);

struct RescueEnd {
  // It could not be saved, and will be tried again.
  bool keeps_snapshot = false;
  // None if the job is to go on. RECOVERING if its pause has to wait.
  std::optional<Transition> next = {};
};
RescueEnd AfterRescue(const v1::JobRecord& record);

// `stop`, with what a resume would start from. `saved_step` is 0 with no checkpoint.
Transition WithResumePoint(Transition stop, int saved_step);

}  // namespace ballast
