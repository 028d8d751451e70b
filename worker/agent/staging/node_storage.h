#pragma once

#include <atomic>

#include "ballast/v1/records.pb.h"
#include "common/remote/server_store.h"
#include "worker/agent/staging/scratch.h"

namespace ballast {

// This node's ways to the server's storage.
class NodeStorage {
 public:
  // Finds the shortest: the folder itself, the bucket with the node's own credentials, or the
  // server.
  NodeStorage(const v1::StorageInfo& storage, ServerStore& server, ScratchSpace& scratch);

  v1::Node::Access access() const { return access_; }
  // For people.
  const std::string& why() const { return why_; }
  ObjectStore& store() const { return *store_; }
  // For an s3:// address in a spec.
  ObjectStore& inputs() const;
  ServerStore& server() const { return server_; }
  ScratchSpace& scratch() const { return scratch_; }

  // Of checkpoints: the bytes that are yet to be uploaded, and all that have been.
  std::atomic<int64_t> backlog = 0;
  std::atomic<int64_t> uploaded = 0;

 private:
  ServerStore& server_;
  ScratchSpace& scratch_;
  std::unique_ptr<ObjectStore> bucket_;
  ObjectStore* store_;
  v1::Node::Access access_ = v1::Node::SERVER;
  std::string why_;
};

// For people; empty if `store` has that storage. An empty `wanted_id` stands for any.
std::string WhyUnseen(ObjectStore& store, const Path& storage, const std::string& wanted_id);

}  // namespace ballast
