#include "worker/agent/staging/transfers.h"

#include <fcntl.h>

#include <condition_variable>
#include <deque>

#include "common/base/proto_json.h"
#include "common/base/units.h"
#include "common/checkpoint/manifest.h"
#include "common/checkpoint/retention.h"
#include "common/storage/fence.h"
#include "common/storage/job_folder.h"
#include "worker/agent/staging/checkpoint_upload.h"
#include "worker/agent/staging/plan_upload.h"

namespace ballast {
namespace {

constexpr absl::Duration kMirrorInterval = absl::Seconds(1);
constexpr absl::Duration kFirstRetry = absl::Milliseconds(250);
// Under the time for which a leaving agent waits to be asked again.
constexpr absl::Duration kLongestRetry = absl::Seconds(5);
constexpr absl::Duration kComplaintInterval = absl::Minutes(1);
// A restart waits no longer for the end of the logs.
constexpr absl::Duration kLogPatience = absl::Seconds(2);

}  // namespace

class Transfers::Work : public std::enable_shared_from_this<Work> {
 public:
  Work(v1::Task task, std::string secret, NodeStorage& storage, Background& background)
      : task_(std::move(task)),
        secret_(std::move(secret)),
        storage_(storage),
        background_(background),
        uploader_(task_, secret_, storage, [this](const std::string& node) {
          v1::Report report;
          report.set_peer_refused(node);
          Tell(std::move(report));
        }) {}

  void Run(const SnapshotStore& snapshots) {
    absl::StatusOr<StagedTask> staged =
        StageIn(task_, secret_, storage_, snapshots, Progress("Fetched", files_effort_));
    {
      const std::scoped_lock lock(mutex_);
      staged_ = std::move(staged);
      if (!staged_->ok()) return;
    }
    background_.Wake();
    if (task_.staged() && !task_.has_prepare()) {
      background_.Run([self = shared_from_this()] { self->UploadCheckpoints(); });
    }
    MirrorFiles(**staged_);
  }

 private:
  friend class Transfers;
  using Lock = std::unique_lock<std::mutex>;

  void Tell(v1::Report report) {
    const std::scoped_lock lock(mutex_);
    reports_.push_back(std::move(report));
    background_.Wake();
  }

  absl::Status Check(const std::atomic<Effort>& effort) const {
    return effort == Effort::kNone || background_.stopping() ? absl::CancelledError()
                                                             : absl::OkStatus();
  }

  Meter Progress(std::string verb, const std::atomic<Effort>& effort) {
    struct Tally {
      std::mutex mutex;
      int64_t bytes = 0;
      absl::Time told = SteadyNow();
    };
    return [this, &effort, verb = std::move(verb),
            tally = std::make_shared<Tally>()](int64_t bytes) {
      const std::scoped_lock lock(tally->mutex);
      tally->bytes += bytes;
      if (task_.has_prepare() && tally->bytes > 0 && SteadyNow() - tally->told > absl::Seconds(1)) {
        tally->told = SteadyNow();
        v1::Report report;
        report.mutable_planning()->set_progress(
            absl::StrCat(verb, " ", FormatBytes(tally->bytes), " of its inputs"));
        Tell(std::move(report));
      }
      return Check(effort);
    };
  }

  // Of a failure that will be tried again, at most once a minute, and once it is all that the job
  // waits for.
  void Complain(std::string_view what, const absl::Status& why) {
    v1::Report report;
    const std::string message =
        AsUtf8(absl::StrCat(what, " could not be uploaded: ", why.message(), ". Trying again."));
    {
      const std::scoped_lock lock(mutex_);
      const bool began_to_block = finishing_ && !std::exchange(said_blocking_, true);
      if (!began_to_block && SteadyNow() - complained_ < kComplaintInterval) return;
      complained_ = SteadyNow();
      if (task_.has_prepare()) {
        report.mutable_planning()->set_progress(message);
      } else {
        v1::RankReport::SaveFailed& failed =
            *report.mutable_from_rank()->mutable_report()->mutable_save_failed();
        failed.set_message(message);
        failed.set_blocking(finishing_);
      }
    }
    Tell(std::move(report));
  }

  // Returns whether to try again.
  bool Rest(absl::Duration& delay, const std::atomic<Effort>& effort) {
    Lock lock(mutex_);
    changed_.wait_for(lock, absl::ToChronoMilliseconds(delay),
                      [&] { return effort != Effort::kUntilDone; });
    delay = std::min(2 * delay, kLongestRetry);
    return effort == Effort::kUntilDone && !background_.stopping();
  }

  void UploadCheckpoints() {
    const Meter meter = [&](int64_t /*bytes*/) { return Check(checkpoint_effort_); };
    for (absl::Duration delay = kFirstRetry; Check(checkpoint_effort_).ok();) {
      {
        Lock lock(mutex_);
        changed_.wait(lock, [&] { return finishing_ || !waiting_.empty(); });
        if (waiting_.empty()) break;
        uploading_ = std::move(waiting_.front());
        waiting_.pop_front();
      }
      const v1::SavedCheckpoint saved = *uploading_;
      const absl::StatusOr<v1::SavedCheckpoint> stored = uploader_.Upload(saved, meter);
      if (stored.ok()) {
        v1::Report report;
        *report.mutable_from_rank()->mutable_report()->mutable_saved() = *stored;
        Tell(std::move(report));
        uploader_.Remove(saved, meter);
        delay = kFirstRetry;
      }
      {
        const std::scoped_lock lock(mutex_);
        uploading_.reset();
        if (stored.ok()) complained_ = absl::InfinitePast();
        if (stored.ok()) continue;
        waiting_.push_front(saved);
        Thin();
      }
      // A node that has just died is not the store's failure, and the server is about to say so.
      if (!Rest(delay, checkpoint_effort_)) break;
      Complain(absl::StrCat("Step ", saved.checkpoint().step()), stored.status());
    }
    const std::scoped_lock lock(mutex_);
    checkpoints_done_ = true;
  }

  // Bounds the backlog on the nodes' disks. With the lock.
  void Thin() {
    std::vector<v1::Checkpoint> all;
    for (const v1::SavedCheckpoint& saved : waiting_) {
      all.emplace_back(saved.checkpoint()).set_state(v1::Checkpoint::COMMITTED);
    }
    v1::CheckpointSpec wanted;
    wanted.set_keep(1);
    wanted.set_keep_best(task_.train().spec().checkpoint().keep_best());
    for (const std::string& path : Expired(all, wanted)) {
      const auto expired = std::ranges::find_if(
          waiting_, [&](const auto& each) { return each.checkpoint().path() == path; });
      background_.Run([self = shared_from_this(), saved = *expired] {
        self->uploader_.Remove(
            saved, [&](int64_t /*bytes*/) { return self->Check(self->checkpoint_effort_); });
      });
      waiting_.erase(expired);
    }
  }

  // Fails unless the store has said within a second that the attempt has not been given up. So a
  // write that it allows ends before the next attempt begins.
  absl::Status CheckFence() {
    RETURN_IF_ERROR(Check(files_effort_));
    if (!task_.has_train() || SteadyNow() - unfenced_ < kMirrorInterval) return absl::OkStatus();
    const absl::Time asked = SteadyNow();
    ASSIGN_OR_RETURN(const bool fenced, IsFenced(storage_.store(), task_.train().folder()));
    if (!fenced) {
      unfenced_ = asked;
      return absl::OkStatus();
    }
    checkpoint_effort_ = files_effort_ = Effort::kNone;
    Fence(LocalStore(), (*staged_)->task.train().folder()).IgnoreError();
    return absl::CancelledError();
  }

  std::optional<Mirror> LogsOf(const StagedTask& staged) const {
    if (!task_.staged() || (task_.has_rescue() && task_.first_rank() != 0)) return std::nullopt;
    if (task_.has_train())
      return Mirror(storage_.store(), staged.task.train().folder(), task_.train().folder(), ".log");
    const Path log = (task_.has_prepare() ? PreparationLog : RescueLog)(staged.task.job_folder());
    // A bucket has a job's folder only once there is something in it.
    File::Open(log, O_WRONLY | O_CREAT).IgnoreError();
    return Mirror(storage_.store(), log.parent_path(), task_.job_folder(), log.filename());
  }

  void MirrorFiles(StagedTask& staged) {
    std::optional<Mirror> logs = LogsOf(staged);
    const Meter unless_stopping = [&](int64_t /*bytes*/) {
      return background_.stopping() ? absl::CancelledError() : absl::OkStatus();
    };
    const Meter unless_fenced = [&](int64_t /*bytes*/) { return CheckFence(); };
    for (Lock lock(mutex_); !changed_.wait_for(lock, absl::ToChronoMilliseconds(kMirrorInterval),
                                               [&] { return finishing_; });
         lock.lock()) {
      lock.unlock();
      if (logs && CheckFence().ok()) logs->Upload(/*last=*/false, unless_stopping).IgnoreError();
      if (!staged.lasting) continue;
      const absl::Status status = staged.lasting->Upload(/*last=*/false, unless_fenced);
      if (!status.ok() && !absl::IsCancelled(status)) Complain("Its lasting folder", status);
    }
    for (absl::Duration delay = kFirstRetry; Check(files_effort_).ok();) {
      absl::Status status =
          staged.lasting ? staged.lasting->Upload(/*last=*/true, unless_fenced) : absl::OkStatus();
      if (status.ok() && planned_ && logs) status = logs->Upload(/*last=*/true, unless_stopping);
      if (status.ok() && planned_) status = UploadResult(staged);
      if (status.ok() || !Rest(delay, files_effort_)) break;
      Complain(planned_ ? "Its inputs" : "Its lasting folder", status);
    }
    {
      const std::scoped_lock lock(mutex_);
      logs_deadline_ = SteadyNow() + kLogPatience;
    }
    if (logs) logs->Upload(/*last=*/true, unless_stopping).IgnoreError();
    const std::scoped_lock lock(mutex_);
    logs_deadline_ = absl::InfinitePast();
  }

  absl::Status UploadResult(const StagedTask& staged) {
    const Meter meter = Progress("Uploaded", files_effort_);
    v1::Report report;
    v1::PlanReport& result = *report.mutable_planning() = *planned_;
    const absl::StatusOr<v1::Plan> plan = UploadPlan(result.plan(), staged, storage_, meter);
    if (absl::IsInvalidArgument(plan.status())) {
      result.set_invalid(AsUtf8(plan.status().message()));
    } else {
      ASSIGN_OR_RETURN(*result.mutable_plan(), plan);
    }
    if (result.has_plan() && result.has_imported()) {
      // An export of it must find the plan's files.
      const Path folder = result.imported().checkpoint().path();
      ASSIGN_OR_RETURN(v1::Manifest manifest, ReadManifest(folder));
      if (manifest.has_plan()) *manifest.mutable_plan() = result.plan();
      RETURN_IF_ERROR(PublishFile(folder / kManifestName, EncodeManifest(manifest)));
    }
    if (result.has_plan() && result.has_imported() && task_.staged()) {
      ASSIGN_OR_RETURN(*result.mutable_imported(), uploader_.Upload(result.imported(), meter));
    }
    Tell(std::move(report));
    return absl::OkStatus();
  }

  const v1::Task task_;
  const std::string secret_;
  NodeStorage& storage_;
  Background& background_;
  const CheckpointUploader uploader_;
  std::atomic<Effort> checkpoint_effort_ = Effort::kUntilDone;
  std::atomic<Effort> files_effort_ = Effort::kUntilDone;
  // Of the mirror's thread.
  absl::Time unfenced_ = absl::InfinitePast();

  std::mutex mutex_;
  std::condition_variable changed_;
  // Set once.
  std::optional<absl::StatusOr<StagedTask>> staged_;
  // Not after finishing_.
  std::optional<v1::PlanReport> planned_;
  bool finishing_ = false;
  std::deque<v1::SavedCheckpoint> waiting_;
  std::optional<v1::SavedCheckpoint> uploading_;
  bool checkpoints_done_ = !task_.staged() || task_.has_prepare();
  // All but the logs has been mirrored, unless this is the infinite future.
  absl::Time logs_deadline_ = absl::InfiniteFuture();
  absl::Time complained_ = absl::InfinitePast();
  bool said_blocking_ = false;
  std::vector<v1::Report> reports_;
};

Transfers::Transfers(const v1::Task& task, std::string secret, NodeStorage& storage,
                     const SnapshotStore& snapshots, Background& background)
    : work_(std::make_shared<Work>(task, std::move(secret), storage, background)) {
  background.Run([work = work_, &snapshots] { work->Run(snapshots); });
}

Transfers::~Transfers() { Finish(Effort::kNone, Effort::kNone); }

std::optional<absl::StatusOr<v1::Task>> Transfers::Staged() const {
  const std::scoped_lock lock(work_->mutex_);
  if (!work_->staged_) return std::nullopt;
  if (!work_->staged_->ok()) return work_->staged_->status();
  return (*work_->staged_)->task;
}

std::string Transfers::Shown(const std::string& text) const {
  const std::scoped_lock lock(work_->mutex_);
  return work_->staged_ && work_->staged_->ok() ? (*work_->staged_)->Shown(text) : text;
}

void Transfers::Upload(const v1::SavedCheckpoint& saved) {
  const std::scoped_lock lock(work_->mutex_);
  work_->waiting_.push_back(saved);
  work_->Thin();
  work_->changed_.notify_all();
}

void Transfers::Upload(v1::PlanReport planned) {
  const std::scoped_lock lock(work_->mutex_);
  work_->planned_ = std::move(planned);
}

bool Transfers::HasIrreplaceable(int step) const {
  const auto is_irreplaceable = [&](const v1::SavedCheckpoint& saved) {
    return saved.checkpoint().step() > step || saved.checkpoint().has_validation_loss();
  };
  const std::scoped_lock lock(work_->mutex_);
  return std::ranges::any_of(work_->waiting_, is_irreplaceable) ||
         (work_->uploading_ && is_irreplaceable(*work_->uploading_));
}

void Transfers::Finish(Effort checkpoints, Effort files) {
  const std::scoped_lock lock(work_->mutex_);
  work_->finishing_ = true;
  work_->checkpoint_effort_ = std::max(work_->checkpoint_effort_.load(), checkpoints);
  work_->files_effort_ = std::max(work_->files_effort_.load(), files);
  work_->changed_.notify_all();
}

bool Transfers::done() const {
  const std::scoped_lock lock(work_->mutex_);
  if (work_->staged_ && !work_->staged_->ok()) return true;
  // The next task must not begin while this one still writes to the same scratch.
  if (!work_->staged_) return false;
  return (work_->checkpoints_done_ || work_->checkpoint_effort_ == Effort::kNone) &&
         (SteadyNow() >= work_->logs_deadline_ || work_->files_effort_ == Effort::kNone);
}

std::vector<v1::Report> Transfers::TakeReports() {
  const std::scoped_lock lock(work_->mutex_);
  return std::exchange(work_->reports_, {});
}

}  // namespace ballast
