// Takes a checkpoint from its nodes' own disks into the store. Each node uploads its own files, and
// the first puts the manifest once all of them are there.
#pragma once

#include "ballast/v1/state.pb.h"
#include "worker/agent/peer/peer_channel.h"
#include "worker/agent/staging/node_storage.h"

namespace ballast {

// For the task's first node.
class CheckpointUploader {
 public:
  // `task` is as the server gave it. `refused` is told of a node on whose port nothing listens.
  CheckpointUploader(v1::Task task, std::string secret, NodeStorage& storage,
                     std::function<void(const std::string& node)> refused)
      : task_(std::move(task)),
        secret_(std::move(secret)),
        storage_(storage),
        refused_(std::move(refused)) {}

  // `saved` has its path on this node, and the result its address. After a failure it can be
  // repeated.
  absl::StatusOr<v1::SavedCheckpoint> Upload(const v1::SavedCheckpoint& saved,
                                             const Meter& meter) const;
  // From all nodes' disks, as far as they answer.
  void Remove(const v1::SavedCheckpoint& saved, const Meter& meter) const;

 private:
  Path AddressOf(const v1::SavedCheckpoint& saved) const;
  absl::StatusOr<v1::PeerAnswer> Ask(const v1::Peer& peer, const v1::PeerRequest& request,
                                     const Meter& meter) const;

  v1::Task task_;
  std::string secret_;
  NodeStorage& storage_;
  std::function<void(const std::string&)> refused_;
};

// For the others: answers a `list`, an `upload` or a `remove`.
absl::Status ServeCheckpoint(PeerChannel& channel, const v1::PeerRequest& request,
                             NodeStorage& storage, const Meter& meter);

}  // namespace ballast
