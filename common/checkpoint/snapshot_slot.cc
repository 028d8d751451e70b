#include "common/checkpoint/snapshot_slot.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmath>

#include "common/base/proto_json.h"
#include "common/base/units.h"
#include "common/checkpoint/finite.h"
#include "common/ipc/shared_memory.h"
#include "common/storage/checksum.h"

namespace ballast {
namespace {

constexpr int64_t kSealBytes = sizeof(int64_t);
constexpr int64_t kCopiedOffset = SnapshotSlot::kRecordBytes - sizeof(int64_t);

absl::Status Put(int fd, int64_t offset, const void* data, int64_t bytes) {
  return pwrite(fd, data, bytes, offset) == bytes ? absl::OkStatus() : Errno("a snapshot slot");
}

}  // namespace

int64_t SnapshotBytesPerRank(int64_t checkpoint_bytes, int ranks) {
  return 2 * (CeilDiv(checkpoint_bytes, ranks) + SnapshotSlot::kRecordBytes);
}

std::string CostOfNoSnapshots(const v1::CheckpointSpec& spec) {
  return absl::StrCat(
      "Training waits for each checkpoint, and a crash costs up to ",
      spec.has_every_steps() ? Count(spec.every_steps(), "step") : spec.every() + " of training",
      ".");
}

std::string NoSnapshots(std::string_view why, const v1::CheckpointSpec& spec) {
  return absl::StrCat("There is no room for snapshots: ", why, ". ", CostOfNoSnapshots(spec));
}

std::optional<v1::Snapshot> SnapshotSlot::Read() const {
  int64_t length = 0;
  if (pread(fd_, &length, kSealBytes, 0) != kSealBytes || length <= 0 || length > kRecordBytes) {
    return std::nullopt;
  }
  std::string bytes(length, '\0');
  v1::Snapshot record;
  if (pread(fd_, bytes.data(), length, kSealBytes) != length || !FromJson(bytes, record).ok()) {
    return std::nullopt;
  }
  // A script wrote it.
  if (!std::isfinite(record.validation_loss())) record.clear_validation_loss();
  return record;
}

bool SnapshotSlot::Holds(const v1::Snapshot& snapshot) const {
  const std::optional<v1::Snapshot> held = Read();
  return held && IsSameSnapshot(*held, snapshot);
}

absl::Status SnapshotSlot::Unseal() const {
  const int64_t length = 0;
  return Put(fd_, 0, &length, kSealBytes);
}

absl::Status SnapshotSlot::Seal(const v1::Snapshot& record) const {
  const std::string bytes = ToJson(record);
  const int64_t length = std::ssize(bytes);
  if (kSealBytes + length > kCopiedOffset)
    return absl::InternalError("A snapshot's record is too long.");
  RETURN_IF_ERROR(Put(fd_, kSealBytes, bytes.data(), length));
  return Put(fd_, 0, &length, kSealBytes);
}

bool SnapshotSlot::AwaitsCopy() const {
  int64_t word = 0;
  if (pread(fd_, &word, sizeof word, kCopiedOffset) != sizeof word || word == 0) return false;
  const std::optional<v1::Snapshot> held = Read();
  return held && word != int64_t{held->state().step()} + 1;
}

void SnapshotSlot::ExpectCopies(bool expected) const {
  const int64_t word = expected ? -1 : 0;
  Put(fd_, kCopiedOffset, &word, sizeof word).IgnoreError();
}

void SnapshotSlot::NoteCopied(int step) const {
  const int64_t word = int64_t{step} + 1;
  Put(fd_, kCopiedOffset, &word, sizeof word).IgnoreError();
}

int64_t SnapshotSlot::ShardBytes() const {
  struct stat info{};
  return fstat(fd_, &info) == 0 ? std::max<int64_t>(0, info.st_size - kRecordBytes) : 0;
}

absl::Status SnapshotSlot::Allocate(int64_t shard_bytes) const {
  const int result = TEMP_FAILURE_RETRY(fallocate(fd_, 0, 0, kRecordBytes + shard_bytes));
  return result == 0 ? absl::OkStatus() : Errno("shared memory");
}

absl::Status SnapshotSlot::Map() {
  struct stat info{};
  if (fstat(fd_, &info) != 0) return Errno("a snapshot slot");
  if (info.st_size <= kRecordBytes) return absl::InternalError("A snapshot slot is empty.");
  ASSIGN_OR_RETURN(memory_, MapSharedMemory(fd_, info.st_size));
  shard_bytes_ = info.st_size - kRecordBytes;
  return absl::OkStatus();
}

absl::StatusOr<v1::FileRecord> WriteShardFile(std::span<const char> shard, const Path& path) {
  RETURN_IF_ERROR(CheckShardIsFinite(shard));
  ASSIGN_OR_RETURN(RecordingWriter writer, RecordingWriter::Create(path));
  RETURN_IF_ERROR(writer.AppendDirectly({shard.data(), shard.size()}));
  return writer.Finish();
}

}  // namespace ballast
