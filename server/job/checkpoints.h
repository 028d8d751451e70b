// What a job can go on from: its committed checkpoints, and its snapshot.
#pragma once

#include <functional>
#include <optional>

#include "server/job/edit.h"

namespace ballast {

// Oldest first.
std::vector<v1::Checkpoint> ListCheckpoints(JobEdit& edit);
// Of those that are not damaged.
std::optional<StoredCheckpoint> NewestCheckpoint(JobEdit& edit);
// 0 if there is none.
int NewestCheckpointStep(JobEdit& edit);

void RecordCheckpoint(JobEdit& edit, const v1::SavedCheckpoint& saved);
// Records it, and discards those that then expire.
void CommitCheckpoint(JobEdit& edit, const v1::SavedCheckpoint& saved);
void MarkDamaged(JobEdit& edit, const std::string& path, const std::string& why);
// Discards those that `unwanted` picks, and counts the bytes of the rest.
void DropCheckpoints(JobEdit& edit, const std::function<bool(const v1::Checkpoint&)>& unwanted);
// These discarded ones are off the disk.
void NoteDeleted(JobEdit& edit, const std::vector<std::string>& paths);

}  // namespace ballast
