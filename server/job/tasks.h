// What a job's record means for its nodes.
#pragma once

#include <optional>
#include <string>

#include "ballast/v1/store.pb.h"
#include "common/base/files.h"
#include "server/scheduler/packing.h"

namespace ballast {

// The server's storage folder or bucket, and the id in its marker file.
struct Storage {
  Path folder;
  std::string id = {};
  // What its cache of prepared data is trimmed to.
  int64_t cache_bytes = 0;
};

// The job's part on `node`, if it has one; null otherwise.
const v1::JobRecord::Running::Part* PartOn(const v1::JobRecord& record, const std::string& node);
v1::JobRecord::Running::Part* PartOn(v1::JobRecord& record, const std::string& node);
// What `node` should be running for the job just now. Its peers have only their names.
std::optional<v1::Task> TaskOn(const v1::JobRecord& record, const std::string& node,
                               const Storage& storage);

// Whether the task still needs that node. In a staged one, the first collects the others' uploads.
inline bool IsAwaited(const v1::JobRecord::Running& running,
                      const v1::JobRecord::Running::Part& part) {
  return !part.ended() || (running.staged() && !running.parts(0).ended());
}

inline bool WantsSearch(const v1::JobRecord& record) {
  return record.unsearched() && !record.has_running();
}

// Where the job's last attempt ran.
Spread LastSpread(const v1::JobRecord& record);

}  // namespace ballast
