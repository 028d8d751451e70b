// Which nodes have which shards of a job's snapshots.
#pragma once

#include "server/job/edit.h"
#include "server/scheduler/packing.h"

namespace ballast {

// As many as its attempt had ranks.
int ShardsOf(const v1::JobRecord& record, const v1::Snapshot& snapshot);
// Whether the holders have all its shards between them.
bool IsWhollyHeld(const v1::JobRecord& record, const v1::Snapshot& snapshot);
// Whether `node` has something that the job may go on from.
bool HoldsSnapshot(const v1::JobRecord& record, const std::string& node);
// Who would save the job's snapshot, and how many of its shards each, in order.
Spread SaversOf(const v1::JobRecord& record);

// In place of what the node had.
void NoteHeld(JobEdit& edit, const std::string& node,
              const google::protobuf::RepeatedPtrField<v1::HeldSnapshot>& held);
// Lets the nodes free all else. With null, all.
void KeepHoldersOf(JobEdit& edit, const v1::Snapshot* snapshot);

void DropSnapshot(JobEdit& edit);
// The ranks' own slots will not do, so the snapshot is fetched from its holders, or else dropped.
void ScatterSnapshot(JobEdit& edit);

// The last attempt's end announced a restart from `snapshot`, whose holders are now lost too.
void NoteSnapshotLost(JobEdit& edit, const v1::Snapshot& snapshot);

}  // namespace ballast
