// ballast-rescue: makes a checkpoint of what an ended attempt left behind. It reads one
// Rescue from the agent's socket, and finds the snapshot's slots, by rank, after that.
#include <fcntl.h>
#include <unistd.h>

#include <csignal>

#include "common/base/log.h"
#include "common/base/proto_json.h"
#include "common/base/version.h"
#include "common/checkpoint/manifest.h"
#include "common/checkpoint/snapshot_slot.h"
#include "common/ipc/line_channel.h"
#include "common/ipc/shared_memory.h"
#include "common/storage/job_folder.h"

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

// From its slot, or from the file that the agent has fetched.
absl::StatusOr<v1::FileRecord> SaveShard(const v1::Rescue& rescue, int index, const Path& folder) {
  const v1::Assignment& attempt = rescue.assignment();
  const int rank = rescue.first_rank() + index;
  if (attempt.restore_folder().empty()) {
    SnapshotSlot slot(kChannelFd + 1 + index);
    if (!slot.Holds(attempt.snapshot())) return absl::NotFoundError("its agent no longer has it");
    RETURN_IF_ERROR(slot.Map());
    return WriteShardFile(slot.shard(), ShardFile(folder, rank));
  }
  ASSIGN_OR_RETURN(const File file, File::Open(ShardFile(attempt.restore_folder(), rank), O_RDWR));
  ASSIGN_OR_RETURN(const std::shared_ptr<char> shard, MapSharedMemory(file.fd(), file.size()));
  return WriteShardFile({shard.get(), static_cast<size_t>(file.size())}, ShardFile(folder, rank));
}

absl::Status SaveSnapshot(const v1::Rescue& rescue, LineChannel& agent) {
  const v1::Assignment& attempt = rescue.assignment();
  const Path folder = CheckpointFolder(rescue.folder(), attempt.snapshot().state().step());
  // On disks of their own the agents put the shards together, and take a folder to be whole.
  const Path draft = attempt.staged() ? rescue.folder() / Path("draft") : folder;
  const bool leads = rescue.first_rank() == 0;
  RETURN_IF_ERROR(MakeFolder(rescue.folder()));
  v1::Manifest manifest = DraftManifest(attempt, attempt.snapshot());
  for (int index = 0; index < rescue.ranks(); ++index) {
    ASSIGN_OR_RETURN(*manifest.add_files(), SaveShard(rescue, index, draft));
    if (leads || attempt.staged()) continue;
    RETURN_IF_ERROR(PublishFile(RecordFileOf(folder, rescue.first_rank() + index),
                                ToJson(manifest.files(index))));
  }
  if (attempt.staged() && rename(draft.c_str(), folder.c_str()) != 0) return Errno(folder.native());
  if (!leads) return absl::OkStatus();
  for (int rank = rescue.ranks(); !attempt.staged() && rank < attempt.spec().resources().ranks();
       ++rank) {
    ASSIGN_OR_RETURN(*manifest.add_files(), AwaitShard(folder, rank));
  }
  RETURN_IF_ERROR(PublishFile(folder / kManifestName, EncodeManifest(manifest)));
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
  const int step = rescue.assignment().snapshot().state().step();
  const absl::Status status = SaveSnapshot(rescue, agent);
  status.ok() ? Log("Saved step ", step, " in ", rescue.folder()) : Complain(step, status, agent);
  return status.ok() ? 0 : 1;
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
