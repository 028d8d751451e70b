#include "worker/agent/task/held_checkpoints.h"

#include "common/checkpoint/manifest.h"
#include "common/checkpoint/retention.h"
#include "common/storage/fence.h"

namespace ballast {
namespace {

// A connected server that takes longer to answer counts as away.
constexpr absl::Duration kPatience = absl::Seconds(20);

}  // namespace

void HeldCheckpoints::Service(absl::Time now) {
  if (held_.empty()) return;
  if (link_.IsAcknowledged(sent_)) {
    sent_ = send_(held_.front());
    sent_time_ = now;
    held_.pop_front();
  }
  if (link_.connected() && now - sent_time_ < kPatience) return;

  std::vector<v1::Checkpoint> all;
  for (const v1::SavedCheckpoint& saved : held_) {
    all.emplace_back(saved.checkpoint()).set_state(v1::Checkpoint::COMMITTED);
  }
  v1::CheckpointSpec wanted;
  wanted.set_keep(1);
  wanted.set_keep_best(keep_best_);
  for (const std::string& path : Expired(all, wanted)) {
    std::erase_if(held_, [&](const auto& saved) { return saved.checkpoint().path() == path; });
    // Deleting may be slow. A server that has given the attempt up may have adopted it.
    background_.Run([&store = store_, folder = Path(path)] {
      if (!IsFenced(store, folder.parent_path()).value_or(true))
        RemoveCheckpoint(store, folder).IgnoreError();
    });
  }
}

void HeldCheckpoints::Flush() {
  for (const v1::SavedCheckpoint& saved : std::exchange(held_, {})) send_(saved);
}

}  // namespace ballast
