#include "worker/agent/keeper/script_saver.h"

#include <sys/eventfd.h>

#include "common/checkpoint/script_checkpoint.h"
#include "common/storage/job_folder.h"
#include "common/storage/journal.h"

namespace ballast {
namespace {

// A script may never save, so its journal cannot wait in memory for that.
constexpr size_t kMaxEntryBytes = 1 << 20;

}  // namespace

ScriptSaver::ScriptSaver(v1::Assignment attempt)
    : attempt_(std::move(attempt)), wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!attempt_.checkpoint().empty()) last_step_ = attempt_.checkpoint_step();
  thread_ = std::thread([this] { Work(); });
}

ScriptSaver::~ScriptSaver() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void ScriptSaver::Journal(const v1::RankReport& report) {
  entries_ += JournalEntry(report);
  if (entries_.size() > kMaxEntryBytes) Post([this] { WriteEntries().IgnoreError(); });
}

void ScriptSaver::Save(v1::ScriptReport::Save save, absl::Status refusal) {
  ++pending_;
  Post([this, save = std::move(save), refusal = std::move(refusal)] {
    Result result{.step = save.state().step(), .saved = refusal.ok() ? Seal(save) : refusal};
    const std::scoped_lock lock(mutex_);
    results_.push_back(std::move(result));
    eventfd_write(fd(), 1);
  });
}

std::vector<ScriptSaver::Result> ScriptSaver::TakeResults() {
  eventfd_t ignored = 0;
  eventfd_read(fd(), &ignored);
  const std::scoped_lock lock(mutex_);
  pending_ -= static_cast<int>(results_.size());
  return std::exchange(results_, {});
}

void ScriptSaver::Post(std::function<void()> work) {
  const std::scoped_lock lock(mutex_);
  queue_.emplace_back([this, entries = std::exchange(entries_, {}), work = std::move(work)] {
    unwritten_ += entries;
    work();
  });
  changed_.notify_all();
}

void ScriptSaver::Work() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closing_ || !queue_.empty(); });
    if (queue_.empty()) return;
    const std::function<void()> work = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    work();
  }
}

absl::Status ScriptSaver::WriteEntries() {
  RETURN_IF_ERROR(WriteJournal(JournalFile(attempt_.folder()), journal_bytes_, unwritten_));
  journal_bytes_ += std::ssize(std::exchange(unwritten_, {}));
  return absl::OkStatus();
}

absl::StatusOr<v1::SavedCheckpoint> ScriptSaver::Seal(const v1::ScriptReport::Save& save) {
  const int step = save.state().step();
  if (last_step_ && step <= *last_step_) {
    return Invalid("there is a checkpoint of step ", *last_step_, " already");
  }
  RETURN_IF_ERROR(WriteEntries());
  v1::Snapshot held;
  held.set_attempt(attempt_.attempt());
  *held.mutable_state() = save.state();
  if (save.has_validation_loss()) held.set_validation_loss(save.validation_loss());
  v1::Manifest manifest = DraftManifest(attempt_, held);
  const Path folder = CheckpointFolder(attempt_.folder(), step);
  RETURN_IF_ERROR(SealScriptCheckpoint(folder, manifest));
  last_step_ = step;
  v1::SavedCheckpoint saved = DescribeCheckpoint(manifest, folder);
  saved.set_stall_seconds(save.stall_seconds());
  return saved;
}

}  // namespace ballast
