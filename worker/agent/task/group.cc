#include "worker/agent/task/group.h"

#include <sys/wait.h>

#include <algorithm>

#include "common/base/proto_json.h"
#include "common/checkpoint/manifest.h"
#include "common/checkpoint/snapshot_slot.h"
#include "common/job/abilities.h"
#include "common/storage/job_folder.h"

namespace ballast {

Group::Group(v1::Task task, const NodeResources& node, const HangTimeouts& timeouts)
    : task_(std::move(task)),
      node_(node),
      watchdog_(task_.train().spec().recovery(), timeouts),
      checkpoints_(node.link, node.storage.store(), node.background,
                   task_.train().spec().checkpoint().keep_best(),
                   [this](const v1::SavedCheckpoint& saved) {
                     v1::RankReport said;
                     *said.mutable_saved() = saved;
                     return Report(0, std::move(said));
                   }) {
  outcome_.set_never_started(true);
  // Even if it never starts: the server has abandoned whatever came after its restore point.
  if (task_.has_train()) {
    snapshot_room_ = node.snapshots.Prepare(task_.train(), task_.devices_size(), task_.first_rank(),
                                            task_.snapshot_shards() > 0);
  }
}

// Without these checks the node would make folders of its own.
bool Group::SeesFolder() {
  const Path folder = task_.job_folder();
  const std::string unseen = WhyUnseen(LocalStore(), folder.parent_path(), task_.storage_id());
  if (!unseen.empty()) {
    task_.storage_id().empty() ? outcome_.set_job_folder_unseen(unseen)
                               : outcome_.set_storage_unseen(unseen);
    return false;
  }
  if (task_.has_prepare() && !task_.prepare().has_previous()) {
    // If it fails, so does opening the log, which is reported.
    MakeFolder(folder, ModeOfFoldersIn(folder.parent_path())).IgnoreError();
  } else if (!Exists(folder)) {
    outcome_.set_job_folder_unseen(AsUtf8(Errno(folder.native()).message()));
    return false;
  }
  return true;
}

void Group::Start() {
  if (!task_.staged() && !SeesFolder()) return;
  // The server knows this, unless the agent has just been restarted without the flag.
  if (!node_.allows_commands &&
      (NeedsCommandNode(task_.train().spec()) || NeedsCommandNode(task_.prepare().spec()))) {
    outcome_.set_never_started(false);
    return FailToStart(absl::PermissionDeniedError("it runs without --allow-commands"));
  }
  phase_ = Phase::kStaging;
  if (NeedsStaging(task_)) {
    transfers_.emplace(task_, node_.peers.SecretOf(task_.job_id()), node_.storage, node_.snapshots,
                       node_.background);
  }
  LaunchWhenReady();
}

void Group::LaunchWhenReady() {
  if (aborted_ || (stopping_ && !task_.has_rescue()) || (transfers_ && yields_wanted_ > 0)) {
    phase_ = Phase::kDraining;
    abandoned_ = true;
    return;
  }
  const std::optional<absl::StatusOr<v1::Task>> staged = transfers_ ? transfers_->Staged() : task_;
  if (!staged) return;
  if (!staged->ok()) return FailToStage(staged->status());
  if (task_.wait()) {
    v1::Report report;
    report.set_ready(true);
    if (!std::exchange(said_ready_, true)) Send(report);
    return;
  }
  v1::Task local = **staged;
  local.set_rendezvous_address(task_.rendezvous_address());
  local.set_rendezvous_port(task_.rendezvous_port());
  local.set_rendezvous_secret(task_.rendezvous_secret());
  task_ = std::move(local);
  phase_ = Phase::kRunning;
  outcome_.set_never_started(false);
  if (task_.upload_only()) {
    v1::PlanReport planned;
    *planned.mutable_plan() = task_.prepare().previous();
    return transfers_->Upload(std::move(planned));
  }
  if (!snapshot_room_.ok()) WarnOfNoSnapshots(snapshot_room_);
  if (task_.copy_to().port() != 0 && node_.copy_bytes_per_second != 0 &&
      !node_.snapshots.SlotsOf(task_.job_id(), 0).empty()) {
    copier_.emplace(task_, node_.peers.SecretOf(task_.job_id()),
                    node_.copy_bytes_per_second.value_or(0), node_.snapshots, node_.link,
                    node_.background);
  }
  Launch();
}

void Group::FailToStage(const absl::Status& status) {
  phase_ = Phase::kDraining;
  const std::string why = AsUtf8(status.message());
  v1::RankFailure failure;
  failure.set_message(why);
  failure.set_cause(v1::Attempt::STORAGE);
  if (absl::IsInvalidArgument(status) && task_.has_prepare()) {
    v1::Report report;
    report.mutable_planning()->set_invalid(why);
    Send(report);
    return;
  }
  if (absl::IsAborted(status)) {
    outcome_.set_snapshot_unreachable(true);
    failure.set_cause(v1::Attempt::NODE_LOST);
  } else if (absl::IsDataLoss(status)) {
    failure.set_checkpoint_damaged(true);
  } else if (!absl::IsResourceExhausted(status) && !absl::IsInvalidArgument(status)) {
    return outcome_.set_job_folder_unseen(why);
  }
  outcome_.set_never_started(false);
  v1::RankExit& exit = *outcome_.add_exits();
  exit.set_rank(task_.first_rank());
  exit.set_exit_code(1);
  *exit.mutable_failure() = failure;
}

void Group::WarnOfNoSnapshots(const absl::Status& why) {
  v1::RankReport said;
  said.mutable_event()->set_kind(v1::Event::WARNING);
  said.mutable_event()->set_message(NoSnapshots(why.message(), task_.train().spec().checkpoint()));
  Report(0, said);
}

void Group::Stop() {
  if (std::exchange(stopping_, true)) return;
  if (phase_ == Phase::kRunning) AskToStop();
  if (task_.has_prepare()) abandoned_ = true;
}

void Group::Abort() {
  aborted_ = true;
  if (task_.has_prepare()) abandoned_ = true;
  Kill();
}

void Group::Abandon() {
  abandoned_ = true;
  Abort();
}

void Group::Follow(const v1::Task& task) {
  if (task.has_train() && task.holders().empty()) node_.snapshots.DropSetAside(task.job_id());
  if (phase_ == Phase::kStaging) task_ = task;
  yields_wanted_ = task.yields();
}

std::vector<int> Group::descriptors() const {
  std::vector<int> open;
  for (const Process& process : processes_) {
    if (process.channel) open.push_back(process.channel->fd());
  }
  return open;
}

void Group::Service(absl::Time now) {
  if (phase_ == Phase::kStaging) LaunchWhenReady();
  if (phase_ == Phase::kNew) phase_ = Phase::kDraining;
  if (phase_ == Phase::kEnded) return;
  if (phase_ == Phase::kRunning) Supervise(now);
  // What comes before `done` must reach the server before the end does.
  const bool drained = phase_ == Phase::kDraining && Drain();
  PassOnTransfers();
  checkpoints_.Service(now);
  if (drained) End();
}

void Group::Supervise(absl::Time now) {
  if (yields_wanted_ > std::exchange(yields_, yields_wanted_)) AskToYield();
  for (int index = 0; index < std::ssize(processes_); ++index) Read(index, now);
  for (int index = 0; index < std::ssize(processes_); ++index) {
    if (processes_[index].pid != 0 && HasEnded(processes_[index].pid)) OnEnded(index, now);
  }
  if (now >= watch_time_) Watch(now);
  // NCCL does not notice a dead peer, so survivors would wait for it.
  if (now >= kill_time_) Kill();
  const auto is_reaped = [](const Process& process) { return process.pid == 0; };
  if (!Advance(now) || !std::ranges::all_of(processes_, is_reaped)) return;
  phase_ = Phase::kDraining;
  if (task_.has_train() && task_.first_rank() == 0) ReportMissedCheckpoints();
}

bool Group::Drain() {
  if (!transfers_) return true;
  using enum Transfers::Effort;
  const bool faulted =
      task_.has_train() && !std::ranges::all_of(outcome_.exits(), &v1::RankExit::has_finished);
  const Transfers::Effort files = abandoned_ ? kNone : aborted_ ? kUntilFailure : kUntilDone;
  Transfers::Effort checkpoints = files;
  // A restart from a snapshot needs no store, so it does not wait for one.
  for (const v1::Snapshot& held :
       faulted ? node_.snapshots.Shared(task_.job_id()) : std::vector<v1::Snapshot>()) {
    checkpoints = std::max(
        checkpoints, transfers_->HasIrreplaceable(held.state().step()) ? kUntilFailure : kNone);
  }
  transfers_->Finish(checkpoints, files);
  // The last snapshot is what the job goes on from, if a node goes before its upload has ended.
  const bool copying = copier_ && task_.staged() && !faulted && !aborted_ &&
                       (copier_->IsBehind() || node_.snapshots.IsReceiving(task_.job_id()));
  return transfers_->done() && !copying;
}

void Group::PassOnTransfers() {
  if (!transfers_) return;
  for (v1::Report& report : transfers_->TakeReports()) {
    const v1::RankReport& said = report.from_rank().report();
    said.has_saved() ? checkpoints_.Add(said.saved()) : static_cast<void>(Send(std::move(report)));
  }
}

void Group::Read(int index, absl::Time now) {
  while (processes_[index].channel && ReadOne(index, now)) {
  }
}

void Group::Watch(absl::Time now) {
  watch_time_ = now + Watchdog::kPeriod;
  const std::vector<SignsOfLife> ranks = Look();
  if (ranks.empty() || outcome_.hung_seconds() > 0) return;
  if (const std::optional<absl::Duration> hung = watchdog_.Check(ranks, now)) {
    outcome_.set_hung_seconds(absl::ToDoubleSeconds(*hung));
    Kill();
  }
}

void Group::Reap(int index, v1::RankExit& exit, absl::Time now) {
  const int status = node_.launcher.Reap(std::exchange(processes_[index].pid, 0));
  Read(index, now);
  processes_[index].channel.reset();
  exit.set_rank(task_.first_rank() + index);
  exit.set_exit_code(WIFEXITED(status) ? WEXITSTATUS(status) : 0);
  exit.set_signal(WIFSIGNALED(status) ? WTERMSIG(status) : 0);
}

void Group::AbortAfter(const v1::RankExit& exit, absl::Time now) {
  // A rank that only lost a peer is not the culprit, which our own victims could hide.
  constexpr absl::Duration kLostPeerGrace = absl::Seconds(3);
  kill_time_ = std::min(kill_time_, exit.failure().lost_peer() ? now + kLostPeerGrace : now);
}

void Group::FailToStart(const absl::Status& status) {
  v1::RankExit& exit = *outcome_.add_exits();
  exit.set_rank(task_.first_rank() + static_cast<int>(processes_.size()));
  exit.set_exit_code(1);
  exit.set_last_lines(AsUtf8(absl::StrCat("The agent could not start it: ", status.message())));
  Kill();
}

void Group::Hold(const v1::SavedCheckpoint& saved) {
  saved_step_ = saved.checkpoint().step();
  task_.staged() ? transfers_->Upload(saved) : checkpoints_.Add(saved);
}

void Group::End() {
  phase_ = Phase::kEnded;
  copier_.reset();
  if (task_.has_train()) {
    for (const v1::Snapshot& held : node_.snapshots.Shared(task_.job_id()))
      *outcome_.add_snapshots() = held;
    node_.snapshots.Describe(task_.job_id(), outcome_);
  }
  for (v1::RankExit& exit : *outcome_.mutable_exits()) {
    if (!transfers_ || !exit.has_failure()) continue;
    exit.mutable_failure()->set_message(transfers_->Shown(exit.failure().message()));
  }
  transfers_.reset();
  checkpoints_.Flush();
  v1::Report report;
  *report.mutable_ended() = outcome_;
  Report(report);
}

// Rank 0 may die between publishing a manifest and saying so. The shards were
// synced before it, and are verified when they are restored.
void Group::ReportMissedCheckpoints() {
  for (const auto& [step, folder] : CheckpointFoldersIn(LocalStore(), task_.train().folder())) {
    if (step <= saved_step_) continue;
    const absl::StatusOr<v1::Manifest> manifest = ReadManifest(folder);
    if (manifest.ok() && SyncFolder(folder).ok()) Hold(DescribeCheckpoint(*manifest, folder));
  }
}

int64_t Group::Report(v1::Report report) {
  if (transfers_ && report.planning().has_plan()) {
    transfers_->Upload(report.planning());
    return 0;
  }
  if (transfers_ && report.planning().has_invalid()) {
    report.mutable_planning()->set_invalid(transfers_->Shown(report.planning().invalid()));
  }
  const v1::RankReport& said = report.from_rank().report();
  const std::optional<int> step =
      said.has_progress() ? std::optional(said.progress().state().step()) : std::nullopt;
  const int64_t sequence = Send(std::move(report));
  if (copier_ && step) copier_->NoteReported(*step);
  return sequence;
}

int64_t Group::Send(v1::Report report) {
  report.set_job_id(task_.job_id());
  report.set_task(task_.number());
  return node_.link.Send(std::move(report));
}

int64_t Group::Report(int rank, v1::RankReport said) {
  v1::Report report;
  report.mutable_from_rank()->set_rank(rank);
  *report.mutable_from_rank()->mutable_report() = std::move(said);
  return Report(std::move(report));
}

}  // namespace ballast
