#pragma once

#include <vector>

#include "common/files.h"
#include "server/store/store.h"

namespace ballast {

// Deletes the checkpoint folders of a job that the database does not list: those
// that retention or a rollback dropped, and saves that a dead attempt never finished. The two
// arguments come from one view of the database, which may be out of date: what
// its live attempt or a later one may still commit is left alone.
void SweepCheckpoints(const v1::JobRecord& record, const std::vector<StoredCheckpoint>& listed);

// Whether the job's folder holds later work than its record knows of, as after a
// backup has been restored. Going on would overwrite that work, or sweep it away.
bool FolderIsAhead(const v1::JobRecord& record);
std::string OutdatedReason(const v1::Job& job);

}  // namespace ballast
