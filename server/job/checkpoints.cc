#include "server/job/checkpoints.h"

#include <algorithm>
#include <ranges>

#include "common/base/units.h"
#include "common/checkpoint/retention.h"

namespace ballast {

using v1::Event;

std::vector<v1::Checkpoint> ListCheckpoints(JobEdit& edit) {
  std::vector<v1::Checkpoint> all;
  for (StoredCheckpoint& each : edit.store.ListCheckpoints(edit.job.id())) {
    all.push_back(std::move(each.checkpoint));
  }
  return all;
}

std::optional<StoredCheckpoint> NewestCheckpoint(JobEdit& edit) {
  std::vector<StoredCheckpoint> all = edit.store.ListCheckpoints(edit.job.id());
  for (StoredCheckpoint& stored : all | std::views::reverse) {
    if (stored.checkpoint.state() == v1::Checkpoint::COMMITTED) return std::move(stored);
  }
  return std::nullopt;
}

int NewestCheckpointStep(JobEdit& edit) {
  return NewestCheckpoint(edit).value_or(StoredCheckpoint()).checkpoint.step();
}

void RecordCheckpoint(JobEdit& edit, const v1::SavedCheckpoint& saved) {
  StoredCheckpoint stored{.checkpoint = saved.checkpoint(), .state = saved.state()};
  stored.checkpoint.set_state(v1::Checkpoint::COMMITTED);
  edit.store.PutCheckpoint(edit.job.id(), stored);
  edit.store.MarkSaved(edit.job.id(), stored.checkpoint.step());
  *edit.record.mutable_last_checkpoint_time() = stored.checkpoint.create_time();
  edit.record.set_last_checkpoint_step(stored.checkpoint.step());
  edit.job.clear_save_error();
  if (saved.stall_seconds() > 0) edit.effects.stall_seconds.push_back(saved.stall_seconds());
  edit.Note(Event::CHECKPOINT_COMMITTED,
            absl::StrCat("Saved step ", stored.checkpoint.step(), " (",
                         FormatBytes(BytesOf(stored.checkpoint)), ")."));
}

void CommitCheckpoint(JobEdit& edit, const v1::SavedCheckpoint& saved) {
  // Reports come in order, so its step rows are stored. If not, history would have a hole.
  if (saved.checkpoint().step() > edit.job.step()) return;
  RecordCheckpoint(edit, saved);
  const std::vector<std::string> expired =
      Expired(ListCheckpoints(edit), edit.job.spec().checkpoint());
  DropCheckpoints(edit, [&](const v1::Checkpoint& each) {
    return std::ranges::count(expired, each.path()) > 0;
  });
}

void MarkDamaged(JobEdit& edit, const std::string& path, const std::string& why) {
  for (StoredCheckpoint& stored : edit.store.ListCheckpoints(edit.job.id())) {
    if (stored.checkpoint.path() != path) continue;
    stored.checkpoint.set_state(v1::Checkpoint::DAMAGED);
    edit.store.PutCheckpoint(edit.job.id(), stored);
    edit.Note(
        Event::CHECKPOINT_DAMAGED,
        absl::StrCat("The checkpoint of step ", stored.checkpoint.step(), " is damaged: ", why));
  }
}

void DropCheckpoints(JobEdit& edit, const std::function<bool(const v1::Checkpoint&)>& unwanted) {
  edit.job.set_stored_bytes(0);
  for (const StoredCheckpoint& stored : edit.store.ListCheckpoints(edit.job.id())) {
    if (unwanted(stored.checkpoint)) {
      edit.store.DeleteCheckpoint(stored.checkpoint.path());
      edit.record.add_discarded(stored.checkpoint.path());
      edit.effects.untidy_jobs.insert(edit.job.id());
    } else {
      edit.job.set_stored_bytes(edit.job.stored_bytes() + BytesOf(stored.checkpoint));
    }
  }
}

void NoteDeleted(JobEdit& edit, const std::vector<std::string>& paths) {
  for (const std::string& path : paths)
    google::protobuf::erase(*edit.record.mutable_discarded(), path);
}

}  // namespace ballast
