// Both ends of moving one shard of a snapshot between agents.
#pragma once

#include "worker/agent/peer/peer_channel.h"
#include "worker/agent/snapshots/snapshot_store.h"

namespace ballast {

// ABORTED if the slot was overwritten meanwhile, which leaves the channel usable.
absl::Status SendCopy(PeerChannel& channel, const v1::PeerRequest::Copy& copy, int slot,
                      const Meter& meter);
absl::Status TakeCopy(PeerChannel& channel, const v1::PeerRequest::Copy& copy, SnapshotStore& store,
                      const Meter& meter);

// Writes the shard as a checkpoint has it, from this node's memory or from one of the task's
// holders.
absl::Status FetchShard(const v1::Task& task, const std::string& secret,
                        const v1::Snapshot& snapshot, int shard, const SnapshotStore& store,
                        const Path& path, const Meter& meter);
absl::Status ServeShard(PeerChannel& channel, const v1::PeerRequest::Fetch& fetch,
                        const SnapshotStore& store, const Meter& meter);

}  // namespace ballast
