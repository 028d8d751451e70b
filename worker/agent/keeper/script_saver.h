#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

#include "ballast/v1/script.pb.h"
#include "common/base/files.h"

namespace ballast {

// Makes checkpoints of the folders that a script has written, in order, on a thread of its own.
// The attempt's journal is written before each manifest.
class ScriptSaver {
 public:
  struct Result {
    int step = 0;
    absl::StatusOr<v1::SavedCheckpoint> saved;
  };

  explicit ScriptSaver(v1::Assignment attempt);
  // Finishes what it was given.
  ~ScriptSaver();

  void Journal(const v1::RankReport& report);
  // With a `refusal`, that is the result, in its turn.
  void Save(v1::ScriptReport::Save save, absl::Status refusal);

  // Readable when there may be results.
  int fd() const { return wake_.get(); }
  std::vector<Result> TakeResults();
  // Saves whose results have not been taken.
  int pending() const { return pending_; }

 private:
  void Post(std::function<void()> work);
  void Work();
  absl::Status WriteEntries();
  absl::StatusOr<v1::SavedCheckpoint> Seal(const v1::ScriptReport::Save& save);

  const v1::Assignment attempt_;
  Fd wake_;
  // The caller's.
  std::string entries_;
  int pending_ = 0;
  // The thread's.
  std::string unwritten_;
  int64_t journal_bytes_ = 0;
  std::optional<int> last_step_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  std::vector<Result> results_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace ballast
