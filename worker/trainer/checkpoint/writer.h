#pragma once

#include <functional>
#include <future>
#include <optional>

#include "absl/time/time.h"
#include "worker/trainer/checkpoint/shards.h"
#include "worker/trainer/sharding/collectives.h"

namespace ballast {

// Takes one checkpoint from shards to a published manifest. The file work runs on side
// threads, and the ranks synchronize only between its stages, so training can go on meanwhile.
// Every rank gets the same result, and a failed save leaves no folder.
class CheckpointWriter {
 public:
  using Shard = absl::StatusOr<v1::FileRecord>;
  // Rank 0 runs it on a side thread, with the manifest's files filled in.
  using Publisher = std::function<absl::Status(const v1::Manifest&)>;

  // `write_shard` runs on a side thread. It and `publish` may outlive this object.
  CheckpointWriter(Path folder, v1::Manifest draft, std::function<Shard()> write_shard,
                   Publisher publish, Collectives& ranks);

  bool writing_shards() const { return shard_.valid(); }
  // Whether this rank is still at work on the present stage, after waiting up to `patience`.
  bool Busy(absl::Duration patience = absl::ZeroDuration()) const;
  // Collective; waits for the present stage and begins the next. After the last, the result.
  std::optional<absl::Status> Advance();

 private:
  Path folder_;
  v1::Manifest manifest_;
  Publisher publish_;
  Collectives& ranks_;
  std::future<Shard> shard_;
  std::future<absl::Status> published_;
};

// Collective. Saves a sample of every kind of state in `folder`, reads it back and removes it.
absl::Status ProveSavable(const Path& folder, const std::vector<StateTensor>& state,
                          Collectives& ranks);

}  // namespace ballast
