#include "worker/agent/task/group.h"

#include <sys/wait.h>

#include <algorithm>

#include "common/base/proto_json.h"
#include "common/checkpoint/manifest.h"
#include "common/checkpoint/snapshot_slot.h"
#include "common/job/abilities.h"
#include "common/storage/job_folder.h"

namespace ballast {

std::string WhyUnseen(const Path& storage, const std::string& wanted_id) {
  const absl::StatusOr<std::string> id = ReadStorageId(storage);
  if (id.ok() && (wanted_id.empty() || *id == wanted_id)) return "";
  return AsUtf8(absl::StrCat("it cannot see the server's storage folder ", storage.native(), " (",
                             id.ok() ? "it has another of that name" : id.status().message(), ")"));
}

Group::Group(v1::Task task, const NodeResources& node, const HangTimeouts& timeouts)
    : task_(std::move(task)),
      node_(node),
      watchdog_(task_.train().spec().recovery(), timeouts),
      checkpoints_(node.link, task_.train().spec().checkpoint().keep_best(),
                   [this](const v1::SavedCheckpoint& saved) {
                     v1::RankReport said;
                     *said.mutable_saved() = saved;
                     return Report(0, std::move(said));
                   }) {
  outcome_.set_never_started(true);
  // Even if it never starts: the server has abandoned whatever came after its restore point.
  if (task_.has_train())
    snapshot_room_ = node.snapshots.Prepare(task_.train(), task_.devices_size());
}

void Group::Start() {
  // Without these checks the node would make folders of its own.
  const Path folder = task_.job_folder();
  const std::string unseen = WhyUnseen(folder.parent_path(), task_.storage_id());
  if (!unseen.empty()) {
    task_.storage_id().empty() ? outcome_.set_job_folder_unseen(unseen)
                               : outcome_.set_storage_unseen(unseen);
    return;
  }
  if (task_.has_prepare() && !task_.prepare().has_previous()) {
    // If it fails, so does opening the log, which is reported.
    MakeFolder(folder, ModeOfFoldersIn(folder.parent_path())).IgnoreError();
  } else if (!Exists(folder)) {
    outcome_.set_job_folder_unseen(AsUtf8(Errno(folder.native()).message()));
    return;
  }
  outcome_.set_never_started(false);
  // The server knows this, unless the agent has just been restarted without the flag.
  if (!node_.allows_commands &&
      (NeedsCommandNode(task_.train().spec()) || NeedsCommandNode(task_.prepare().spec()))) {
    return FailToStart(absl::PermissionDeniedError("it runs without --allow-commands"));
  }
  if (!snapshot_room_.ok()) WarnOfNoSnapshots(snapshot_room_);
  Launch();
}

void Group::WarnOfNoSnapshots(const absl::Status& why) {
  v1::RankReport said;
  said.mutable_event()->set_kind(v1::Event::WARNING);
  said.mutable_event()->set_message(NoSnapshots(why.message(), task_.train().spec().checkpoint()));
  Report(0, said);
}

void Group::Stop() {
  if (!std::exchange(stopping_, true)) AskToStop();
}

void Group::Follow(const v1::Task& task) {
  if (task.yields() > std::exchange(yields_, task.yields())) AskToYield();
}

std::vector<int> Group::descriptors() const {
  std::vector<int> open;
  for (const Process& process : processes_) {
    if (process.channel) open.push_back(process.channel->fd());
  }
  return open;
}

void Group::Service(absl::Time now) {
  if (ended_) return;
  for (int index = 0; index < std::ssize(processes_); ++index) Read(index, now);
  for (int index = 0; index < std::ssize(processes_); ++index) {
    if (processes_[index].pid != 0 && HasEnded(processes_[index].pid)) OnEnded(index, now);
  }
  checkpoints_.Service(now);
  if (now >= watch_time_) Watch(now);
  // NCCL does not notice a dead peer, so survivors would wait for it.
  if (now >= kill_time_) Kill();
  const auto is_reaped = [](const Process& process) { return process.pid == 0; };
  if (Advance(now) && std::ranges::all_of(processes_, is_reaped)) End();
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
  checkpoints_.Add(saved);
}

void Group::End() {
  ended_ = true;
  if (task_.has_train()) {
    if (task_.first_rank() == 0) ReportMissedCheckpoints();
    for (const v1::Snapshot& held : node_.snapshots.Shared(task_.job_id()))
      *outcome_.add_snapshots() = held;
  }
  checkpoints_.Flush();
  v1::Report report;
  *report.mutable_ended() = outcome_;
  Report(report);
}

// Rank 0 may die between publishing a manifest and saying so. The shards were
// synced before it, and are verified when they are restored.
void Group::ReportMissedCheckpoints() {
  for (const auto& [step, folder] : CheckpointFoldersIn(task_.train().folder())) {
    if (step <= saved_step_) continue;
    const absl::StatusOr<v1::Manifest> manifest = ReadManifest(folder);
    if (manifest.ok() && SyncFolder(folder).ok()) {
      checkpoints_.Add(DescribeCheckpoint(*manifest, folder));
    }
  }
}

int64_t Group::Report(v1::Report report) {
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
