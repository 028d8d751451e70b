// An attempt's step rows and events, as length-prefixed RankReports. It is written
// before each manifest, so a checkpoint whose reports died with their agent can
// still be committed with no hole in the history.
#pragma once

#include <functional>
#include <string>

#include "ballast/v1/rank.pb.h"
#include "common/base/files.h"
#include "common/storage/object_store.h"

namespace ballast {

std::string JournalEntry(const v1::RankReport& report);

// Writes `entries` at `offset`, durably. After a failure it can be repeated.
absl::Status WriteJournal(const Path& path, int64_t offset, std::string_view entries);

// Visits the entries in order, up to the first that is cut short.
absl::Status ReadJournal(ObjectStore& store, const Path& path,
                         const std::function<void(const v1::RankReport&)>& visit);

}  // namespace ballast
