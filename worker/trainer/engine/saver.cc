#include "worker/trainer/engine/saver.h"

#include <unistd.h>

#include <algorithm>

#include "common/base/log.h"
#include "common/base/proto_json.h"
#include "common/base/units.h"
#include "common/checkpoint/finite.h"
#include "common/job/run_length.h"
#include "common/storage/job_folder.h"
#include "common/storage/journal.h"
#include "worker/trainer/base/activity.h"
#include "worker/trainer/engine/failure.h"
#include "worker/trainer/policy/saving.h"

namespace ballast {
namespace {

// How long a checkpoint that is due waits for the one before. Then it is put off.
constexpr absl::Duration kPatience = absl::Seconds(5);
constexpr absl::Duration kWarningInterval = absl::Minutes(10);

double SecondsSince(absl::Time time) { return absl::ToDoubleSeconds(SteadyNow() - time); }

}  // namespace

Saver::Saver(const v1::Assignment& assignment, const std::vector<StateTensor>& tensors,
             Snapshots* snapshots, Collectives& ranks, AgentLink& agent)
    : assignment_(assignment),
      tensors_(tensors),
      snapshots_(snapshots),
      ranks_(ranks),
      agent_(agent),
      saved_step_(assignment.checkpoint_step()),
      interval_(SaveInterval(assignment.spec().checkpoint())),
      due_(SteadyNow() + interval_ - absl::Seconds(assignment.unsaved_seconds())) {}

absl::Status Saver::Prove(int64_t checkpoint_bytes, int64_t total_steps) {
  const Path folder = assignment_.folder();
  if (absl::Status proof = ProveSavable(folder / "trial", tensors_, ranks_); !proof.ok()) {
    if (absl::IsUnavailable(proof)) return proof;
    return Failure(v1::Attempt::STORAGE, "The job cannot save: ", proof.message());
  }
  if (assignment_.staged()) return absl::OkStatus();  // The agent has made room.
  std::error_code error;
  const auto free = static_cast<int64_t>(std::filesystem::space(folder, error).available);
  // An old checkpoint goes only once a new one is committed, so with less room
  // the job would stop saving for good.
  const v1::CheckpointSpec& spec = assignment_.spec().checkpoint();
  const v1::Plan& plan = assignment_.plan();
  const bool evaluates =
      plan.has_validation() &&
      EvaluationInterval(assignment_.spec(), plan.train().rows(), plan.validation().rows()) > 0;
  const int best = evaluates ? spec.keep_best() : 0;
  const int64_t saves =
      spec.has_every_steps() && best == 0 ? CeilDiv(total_steps, spec.every_steps()) : total_steps;
  const int64_t at_once = std::min(saves, int64_t{1} + spec.keep() + best);
  if (error || free / at_once >= checkpoint_bytes) return absl::OkStatus();
  return Failure(v1::Attempt::STORAGE, "The job cannot save: ", folder.native(), " has ",
                 FormatBytes(free), " free, and may need to hold ", Count(at_once, "checkpoint"),
                 " of ", FormatBytes(checkpoint_bytes), " at once (see checkpoint.keep).");
}

void Saver::AwaitSnapshot() {
  if (snapshots_ == nullptr) return;
  const absl::Duration waited = snapshots_->Await();
  if (save_) *stall_seconds_ += absl::ToDoubleSeconds(waited);
}

void Saver::NoteState(const v1::Snapshot& now) {
  if (snapshots_ != nullptr && MaySnapshot(now.state().step())) snapshots_->SealInPlace(now);
}

// A restart from a later snapshot would pass over a best step that is not yet on disk.
bool Saver::MaySnapshot(int step) const { return step > 0 && !(save_ && save_->among_best); }

bool Saver::IsDue(int step) const {
  const int covered = save_ ? save_->step : saved_step_;
  if (step <= covered || SteadyNow() < retry_time_) return false;
  const v1::CheckpointSpec& spec = assignment_.spec().checkpoint();
  return spec.has_every_steps() ? IsStepDue(spec, covered, step) : SteadyNow() >= due_;
}

int Saver::VoteAt(int step) const {
  return (IsDue(step) ? kCheckpointDue : 0) |
         (snapshots_ == nullptr || !snapshots_->Affordable() ? kSnapshotTooSoon : 0) |
         (save_ && save_->writer.Busy() ? kWriting : 0);
}

void Saver::Act(const v1::Snapshot& now, int tally) {
  const int step = now.state().step();
  if (save_ && (tally & kWriting) == 0) Advance();
  const bool best = now.among_best() && step > saved_step_;
  const bool due = best || (tally & kCheckpointDue) != 0;
  if (due && save_ && (best || !save_->outwaited)) {
    // The best step cannot be put off: the next would be another.
    if (!Finish(best ? absl::InfiniteDuration() : kPatience)) WarnOfSlowStorage(step);
  }
  if (due && !save_) {
    Begin(now, snapshots_ != nullptr);
    if (snapshots_ == nullptr) Finish(absl::InfiniteDuration());
    return;
  }
  if ((tally & kSnapshotTooSoon) == 0 && MaySnapshot(step)) snapshots_->Take(now);
}

void Saver::MustSave(const v1::Snapshot& now) {
  Finish(absl::InfiniteDuration());
  last_ = true;
  // A node that is shutting down may be gone before an upload ends, but not before a copy does.
  if (assignment_.staged() && snapshots_ != nullptr && saved_step_ != now.state().step()) {
    AwaitSnapshot();
    ranks_.Barrier();
    snapshots_->Take(now);
  }
  while (saved_step_ != now.state().step() && fault_.ok()) {
    Begin(now, /*in_background=*/false);
    Finish(absl::InfiniteDuration());
    absl::SleepFor(retry_delay_);
  }
}

bool Saver::SaveToYield(const v1::Snapshot& now) {
  Finish(absl::InfiniteDuration());
  if (saved_step_ == now.state().step()) return true;
  yielding_ = true;
  Begin(now, /*in_background=*/false);
  Finish(absl::InfiniteDuration());
  yielding_ = false;
  return saved_step_ == now.state().step();
}

void Saver::Begin(const v1::Snapshot& now, bool in_background) {
  EnterPhase(v1::Attempt::SAVING);
  const absl::Time began = SteadyNow();
  due_ = began + interval_;
  stall_seconds_ = std::make_shared<std::atomic<double>>(0);
  const Path folder = CheckpointFolder(assignment_.folder(), now.state().step());
  const Path shard = ShardFile(folder, ranks_.rank());
  // After a failed save, rank 0 could clean up only on its own disk.
  if (assignment_.staged()) unlink(shard.c_str());
  std::function<CheckpointWriter::Shard()> write_shard;
  if (in_background) {
    snapshots_->Take(now);
    write_shard = snapshots_->Pin(shard);
  } else {
    write_shard = [written = WriteShard(shard, ShardContents(tensors_))] { return written; };
  }
  save_.emplace(CheckpointWriter(folder, DraftManifest(assignment_, now), write_shard,
                                 MakePublisher(folder, began, in_background), ranks_),
                now.state().step(), now.among_best(), began);
  *stall_seconds_ += SecondsSince(began);
}

CheckpointWriter::Publisher Saver::MakePublisher(const Path& folder, absl::Time began,
                                                 bool in_background) {
  journal_ += agent_.TakeJournal();
  return [folder, began, in_background, entries = journal_, offset = journal_offset_,
          stall_seconds = stall_seconds_, &agent = agent_](const v1::Manifest& manifest) {
    RETURN_IF_ERROR(WriteJournal(JournalFile(folder.parent_path()), offset, entries));
    RETURN_IF_ERROR(PublishFile(folder / kManifestName, EncodeManifest(manifest)));
    v1::RankReport report;
    *report.mutable_saved() = DescribeCheckpoint(manifest, folder);
    report.mutable_saved()->set_stall_seconds(in_background ? stall_seconds->load()
                                                            : SecondsSince(began));
    agent.Send(report);
    Log("Saved step ", manifest.state().step(), " in ", folder.native());
    return absl::OkStatus();
  };
}

void Saver::Advance() {
  const absl::Time began = SteadyNow();
  const std::optional<absl::Status> result = save_->writer.Advance();
  *stall_seconds_ += SecondsSince(began);
  if (snapshots_ != nullptr) snapshots_->Unpin();
  if (!result) return;
  const int step = save_->step;
  save_.reset();
  if (result->ok()) {
    saved_step_ = step;
    retry_delay_ = absl::ZeroDuration();
    journal_offset_ += std::ssize(std::exchange(journal_, {}));
    return;
  }
  if (IsNotFinite(*result)) {
    fault_ =
        Failure(v1::Attempt::DIVERGED, "After step ", step, ", ", result->message(),
                ", so that step was not saved. Lower optimizer.learning_rate or weight_decay.");
    return;
  }
  retry_delay_ = NextRetryDelay(retry_delay_);
  due_ = retry_time_ = SteadyNow() + retry_delay_;
  v1::RankReport report;
  report.mutable_save_failed()->set_message(
      absl::StrCat("Step ", step, " could not be saved: ", AsUtf8(result->message()),
                   ". Trying again in ", FormatSpan(retry_delay_), "."));
  report.mutable_save_failed()->set_blocking(last_);
  report.mutable_save_failed()->set_yield_called_off(yielding_);
  agent_.Announce(report);
  Log(report.save_failed().message());
}

bool Saver::Finish(absl::Duration patience) {
  const absl::Time deadline = SteadyNow() + patience;
  while (save_) {
    EnterPhase(v1::Attempt::SAVING);
    const absl::Time began = SteadyNow();
    const bool busy = save_->writer.Busy(absl::Milliseconds(200));
    bool any_busy = false;
    bool any_late = false;
    for (const auto& theirs : ranks_.Exchange({busy ? 1.0 : 0.0, began >= deadline ? 1.0 : 0.0})) {
      any_busy = any_busy || theirs[0] != 0;
      any_late = any_late || theirs[1] != 0;
    }
    *stall_seconds_ += SecondsSince(began);
    if (!any_busy) {
      Advance();
    } else if (any_late) {
      save_->outwaited = true;
      return false;
    } else if (patience == absl::InfiniteDuration() &&
               SteadyNow() - save_->began > kWarningInterval) {
      WarnOfSlowStorage(save_->step);
    }
  }
  return true;
}

void Saver::WarnOfSlowStorage(int step) {
  if (SteadyNow() - warned_ < kWarningInterval) return;
  warned_ = SteadyNow();
  agent_.Announce(
      v1::Event::STORAGE_SLOW, step,
      absl::StrCat("The storage is slow: step ", save_->step, " is still being written after ",
                   FormatSpan(warned_ - save_->began), ". ",
                   save_->outwaited
                       ? "Training goes on, and the next checkpoint is put off until then."
                       : "Training has to wait for it."));
}

}  // namespace ballast
