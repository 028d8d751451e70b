// What a job's record means for its nodes.
#pragma once

#include <optional>
#include <string>

#include "ballast/v1/store.pb.h"
#include "common/base/files.h"
#include "server/scheduler/packing.h"

namespace ballast {

// The server's storage folder, and the id in its marker file.
struct Storage {
  Path folder;
  std::string id = {};
  // What its cache of prepared data is trimmed to.
  int64_t cache_bytes = 0;
};

// The job's part on `node`, if it has one; null otherwise.
const v1::JobRecord::Running::Part* PartOn(const v1::JobRecord& record, const std::string& node);
// What `node` should be running for the job just now.
std::optional<v1::Task> TaskOn(const v1::JobRecord& record, const std::string& node,
                               const Storage& storage);

inline bool WantsSearch(const v1::JobRecord& record) {
  return record.unsearched() && !record.has_running();
}

// Where the job's last attempt ran.
Spread LastSpread(const v1::JobRecord& record);
// Whether `node` holds a part of a snapshot that the job has between tasks.
bool HoldsSnapshot(const v1::JobRecord& record, const std::string& node);

}  // namespace ballast
