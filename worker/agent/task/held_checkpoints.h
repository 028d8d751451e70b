#pragma once

#include <deque>
#include <functional>

#include "common/storage/object_store.h"
#include "worker/agent/link/background.h"
#include "worker/agent/link/server_link.h"

namespace ballast {

// Bounds an attempt's uncommitted checkpoints while the server is away. The server
// hears of one at a time. That one may be committed without our knowing, so it is never
// touched; of those held back behind it, only the newest and the best are kept.
class HeldCheckpoints {
 public:
  // `send` reports a checkpoint, and returns the report's sequence number.
  HeldCheckpoints(ServerLink& link, ObjectStore& store, Background& background, int keep_best,
                  std::function<int64_t(const v1::SavedCheckpoint&)> send)
      : link_(link),
        store_(store),
        background_(background),
        keep_best_(keep_best),
        send_(std::move(send)) {}

  void Add(v1::SavedCheckpoint saved) { held_.push_back(std::move(saved)); }
  // Reports the next if its turn has come, and deletes those that are too many.
  void Service(absl::Time now);
  // Reports all, since no more will come.
  void Flush();

 private:
  ServerLink& link_;
  ObjectStore& store_;
  Background& background_;
  int keep_best_;
  std::function<int64_t(const v1::SavedCheckpoint&)> send_;
  std::deque<v1::SavedCheckpoint> held_;
  int64_t sent_ = 0;
  absl::Time sent_time_;
};

}  // namespace ballast
