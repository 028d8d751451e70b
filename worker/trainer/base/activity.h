// Shows the agent what this rank is doing, so that it can tell a hang and name its place.
#pragma once

#include "absl/status/status.h"
#include "ballast/v1/records.pb.h"

namespace ballast {

// Maps the page that the agent gave, and starts the side thread's heartbeat.
absl::Status ShareActivity();

void EnterPhase(v1::Attempt::Phase phase);
// Some work has been done.
void NoteMove();
void EnterCollective();

}  // namespace ballast
