#include "worker/agent/task/group.h"

#include "common/base/proto_json.h"
#include "common/checkpoint/manifest.h"
#include "common/storage/job_folder.h"

namespace ballast {

std::string WhyUnseen(const Path& storage, const std::string& wanted_id) {
  const absl::StatusOr<std::string> id = ReadStorageId(storage);
  if (id.ok() && (wanted_id.empty() || *id == wanted_id)) return "";
  return AsUtf8(absl::StrCat("it cannot see the server's storage folder ", storage.native(), " (",
                             id.ok() ? "it has another of that name" : id.status().message(), ")"));
}

Group::Group(v1::Task task, const NodeResources& node)
    : task_(std::move(task)),
      node_(node),
      checkpoints_(node.link, task_.train().spec().checkpoint().keep_best(),
                   [this](const v1::SavedCheckpoint& saved) {
                     v1::RankReport said;
                     *said.mutable_saved() = saved;
                     return Report(0, std::move(said));
                   }) {
  outcome_.set_never_started(true);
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
  Launch();
}

void Group::FailToStart(int index, const absl::Status& status) {
  v1::RankExit& exit = *outcome_.add_exits();
  exit.set_rank(task_.first_rank() + index);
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
