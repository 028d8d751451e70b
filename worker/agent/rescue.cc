// ballast-rescue: makes a checkpoint of what an ended attempt left behind. It reads one
// Rescue from the agent's socket, and finds the snapshot's slots, by rank, after that.
#include <unistd.h>

#include <csignal>
#include <ranges>

#include "common/job_folder.h"
#include "common/journal.h"
#include "common/line_channel.h"
#include "common/log.h"
#include "common/manifest.h"
#include "common/proto_json.h"
#include "common/snapshot_slot.h"
#include "common/version.h"

namespace ballast {
namespace {

absl::Status Announce(const v1::Manifest& manifest, const Path& folder, LineChannel& agent) {
  v1::RankReport report;
  *report.mutable_saved() = DescribeCheckpoint(manifest, folder);
  return agent.Send(report);
}

// Another node's word that its shard is whole.
Path RecordFileOf(const Path& folder, int rank) {
  return ShardFile(folder, rank).replace_extension("json");
}

// If that node fails, the server has us killed.
absl::StatusOr<v1::FileRecord> AwaitShard(const Path& folder, int rank) {
  while (!Exists(RecordFileOf(folder, rank))) absl::SleepFor(absl::Milliseconds(50));
  ASSIGN_OR_RETURN(const std::string text, ReadFile(RecordFileOf(folder, rank), 1 << 16));
  v1::FileRecord record;
  RETURN_IF_ERROR(FromJson(text, record));
  unlink(RecordFileOf(folder, rank).c_str());
  return record;
}

absl::Status SaveSnapshot(const v1::Rescue& rescue, LineChannel& agent) {
  const v1::Assignment& attempt = rescue.assignment();
  const Path folder = CheckpointFolder(rescue.folder(), attempt.snapshot().state().step());
  const bool leads = rescue.first_rank() == 0;
  v1::Manifest manifest = DraftManifest(attempt, attempt.snapshot());
  for (int index = 0; index < rescue.ranks(); ++index) {
    SnapshotSlot slot(kChannelFd + 1 + index);
    const std::optional<v1::Snapshot> held = slot.Read();
    if (!held || !IsSameSnapshot(*held, attempt.snapshot())) {
      return absl::NotFoundError("its agent no longer has it");
    }
    RETURN_IF_ERROR(slot.Map());
    const int rank = rescue.first_rank() + index;
    ASSIGN_OR_RETURN(*manifest.add_files(), slot.WriteShard(ShardFile(folder, rank)));
    if (!leads)
      RETURN_IF_ERROR(PublishFile(RecordFileOf(folder, rank), ToJson(manifest.files(index))));
  }
  if (!leads) return absl::OkStatus();
  for (int rank = rescue.ranks(); rank < attempt.spec().resources().ranks(); ++rank) {
    ASSIGN_OR_RETURN(*manifest.add_files(), AwaitShard(folder, rank));
  }
  RETURN_IF_ERROR(PublishFile(folder / kManifestName, EncodeManifest(manifest)));
  return Announce(manifest, folder, agent);
}

// The attempt may live on behind a partition and delete its own, so we take a copy.
absl::Status TakeOver(const v1::Rescue& rescue, const Path& source, LineChannel& agent) {
  ASSIGN_OR_RETURN(const v1::Manifest manifest, ReadManifest(source));
  const int last = manifest.state().step();
  const Path folder = CheckpointFolder(rescue.folder(), last);
  RETURN_IF_ERROR(CopyCheckpoint(source, folder, manifest));

  std::vector<v1::RankReport> missed;
  int rows_up_to = rescue.known_step();
  ReadJournal(JournalFile(source.parent_path()), [&](const v1::RankReport& report) {
    const int step = report.has_event() ? report.event().step() : report.progress().state().step();
    if (step <= rescue.known_step() || step > last) return;
    if (report.progress().step().step() == rows_up_to + 1) ++rows_up_to;
    // A script need not have a row for every step.
    if (manifest.script_ranks() > 0 && report.has_progress()) rows_up_to = step;
    missed.push_back(report);
  });
  if (rows_up_to < last) return absl::DataLossError("the journal lacks the steps that led to it");
  for (const v1::RankReport& report : missed) RETURN_IF_ERROR(agent.Send(report));
  return Announce(manifest, folder, agent);
}

void Complain(int step, const absl::Status& status, LineChannel& agent) {
  v1::RankReport report;
  report.mutable_save_failed()->set_message(
      absl::StrCat("Step ", step, " could not be saved: ", AsUtf8(status.message())));
  Log(report.save_failed().message());
  agent.Send(report).IgnoreError();
}

int Main() {
  // A cluster manager sends it to every process at once, and this one is saving already.
  std::signal(SIGTERM, SIG_IGN);
  LineChannel agent{Fd(kChannelFd)};
  v1::Rescue rescue;
  if (agent.Receive(rescue).value_or(LineChannel::Got::kClosed) != LineChannel::Got::kMessage) {
    Log("ballast-rescue is run by ballast-agent.");
    return 2;
  }
  const v1::Assignment& attempt = rescue.assignment();
  if (attempt.has_snapshot()) {
    const absl::Status status = SaveSnapshot(rescue, agent);
    if (!status.ok()) Complain(attempt.snapshot().state().step(), status, agent);
    return status.ok() ? 0 : 1;
  }
  const std::map<int, Path> found = CheckpointFoldersIn(attempt.folder());
  for (const auto& [step, folder] : found | std::views::reverse) {
    if (step <= attempt.checkpoint_step() || !Exists(folder / kManifestName)) continue;
    const absl::Status status = TakeOver(rescue, folder, agent);
    if (status.ok()) break;
    Complain(step, status, agent);
  }
  return 0;
}

}  // namespace
}  // namespace ballast

int main(int argc, char** argv) {
  if (ballast::AnswerVersion(argc, argv)) return 0;
  try {
    return ballast::Main();
  } catch (const std::exception& error) {
    std::fputs(error.what(), stderr);
    return 1;
  }
}
