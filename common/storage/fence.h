// Ends an attempt that the server has given up, on a node that it cannot reach. The node cannot
// tell a lost server from a lost link, but it can write only while it sees the storage, so the
// order goes through a file there.
#pragma once

#include <functional>

#include "absl/time/time.h"
#include "common/base/files.h"
#include "common/storage/object_store.h"

namespace ballast {

// By then a fenced attempt's processes have been killed.
inline constexpr absl::Duration kFenceDelay = absl::Seconds(3);

absl::Status Fence(ObjectStore& store, const Path& attempt_folder);
absl::StatusOr<bool> IsFenced(ObjectStore& store, const Path& attempt_folder);

// Calls `fenced` once the attempt is, on a thread that lasts as long as the process.
void WatchFence(const Path& attempt_folder, std::function<void()> fenced);

}  // namespace ballast
