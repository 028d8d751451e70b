#include "worker/agent/staging/checkpoint_upload.h"

#include <future>

#include "absl/time/clock.h"
#include "common/base/parallel.h"
#include "common/checkpoint/manifest.h"
#include "common/remote/inputs.h"
#include "common/storage/checksum.h"
#include "common/storage/job_folder.h"

namespace ballast {
namespace {

using Files = google::protobuf::RepeatedPtrField<v1::FileRecord>;

constexpr int kMostPeersAtOnce = 256;

// Only verified bytes ever appear under a checkpoint's name, so a file that is there is done.
absl::Status UploadFiles(const Path& folder, const Path& address, const Files& files,
                         NodeStorage& storage, const Meter& meter) {
  std::atomic<int64_t> left = 0;
  for (const v1::FileRecord& file : files) left += file.bytes();
  storage.backlog += left;
  const absl::Status status = InParallel(files, [&](const v1::FileRecord& file) {
    if (!IsPlainPath(file.path())) return Invalid(file.path(), " is not a checkpoint's file.");
    const absl::StatusOr<ObjectStore::Object> there = storage.store().Stat(address / file.path());
    if (there.ok() && there->bytes == file.bytes()) return absl::OkStatus();
    if (absl::IsUnavailable(there.status())) return there.status();
    return UploadFile(storage.store(), folder / file.path(), address / file.path(), file.checksum(),
                      [&](int64_t bytes) {
                        left -= bytes;
                        storage.backlog -= bytes;
                        storage.uploaded += bytes;
                        return meter(bytes);
                      });
  });
  storage.backlog -= left;
  return status;
}

absl::Status ListFiles(const Path& folder, bool awaited, Files& files, const Meter& meter) {
  while (awaited && !Exists(folder)) {
    RETURN_IF_ERROR(meter(0));
    absl::SleepFor(absl::Milliseconds(10));
  }
  // A script's ranks here may have written nothing.
  if (!Exists(folder)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<ObjectStore::Object> found, LocalStore().Walk(folder));
  for (const ObjectStore::Object& file : found) {
    ASSIGN_OR_RETURN(*files.Add(), RecordFile(folder, file.path));
  }
  return absl::OkStatus();
}

absl::Status CheckStored(ObjectStore& store, const Path& address, const Files& files) {
  ASSIGN_OR_RETURN(const std::vector<ObjectStore::Object> stored, store.Walk(address));
  std::map<std::string_view, int64_t> sizes;
  for (const ObjectStore::Object& each : stored) sizes[each.path] = each.bytes;
  for (const v1::FileRecord& file : files) {
    if (sizes.contains(file.path()) && sizes[file.path()] == file.bytes()) continue;
    return absl::UnavailableError((address / file.path()).native() + " did not arrive");
  }
  return absl::OkStatus();
}

}  // namespace

Path CheckpointUploader::AddressOf(const v1::SavedCheckpoint& saved) const {
  return Moved(saved.checkpoint().path(), storage_.scratch().JobFolder(task_.job_id()),
               task_.job_folder());
}

absl::StatusOr<v1::PeerAnswer> CheckpointUploader::Ask(const v1::Peer& peer,
                                                       const v1::PeerRequest& request,
                                                       const Meter& meter) const {
  absl::StatusOr<PeerChannel> channel = PeerChannel::Open(peer, task_.job_id(), secret_);
  // It may get its orders after us.
  for (int tries = 0; tries < 20 && task_.has_rescue() && absl::IsUnavailable(channel.status());
       ++tries) {
    RETURN_IF_ERROR(meter(0));
    absl::SleepFor(absl::Milliseconds(50));
    channel = PeerChannel::Open(peer, task_.job_id(), secret_);
  }
  if (absl::IsFailedPrecondition(channel.status())) refused_(peer.node());
  absl::StatusOr<v1::PeerAnswer> answer =
      channel.ok() ? channel->Ask(request, meter) : channel.status();
  RETURN_IF_ERROR(Within(peer.node(), answer.status()));
  return answer;
}

absl::StatusOr<v1::SavedCheckpoint> CheckpointUploader::Upload(const v1::SavedCheckpoint& saved,
                                                               const Meter& meter) const {
  const Path folder = saved.checkpoint().path();
  const Path address = AddressOf(saved);
  ObjectStore& store = storage_.store();
  ASSIGN_OR_RETURN(v1::Manifest manifest, ReadManifest(folder));
  // Only the trainer's ranks have told each other of their files.
  const bool is_listed = task_.has_train() && manifest.script_ranks() == 0;
  std::map<const v1::Peer*, v1::PeerRequest> shares;
  std::map<std::string, v1::FileRecord> all;
  for (const v1::FileRecord& file : manifest.files()) all[file.path()] = file;
  std::map<std::string, v1::FileRecord> own = all;
  for (const v1::Peer& peer : task_.peers()) shares[&peer].mutable_upload()->set_path(address);
  std::mutex mutex;
  RETURN_IF_ERROR(InParallel(
      task_.peers(),
      [&](const v1::Peer& peer) {
        v1::PeerAnswer theirs;
        if (is_listed) {
          for (const int rank : peer.ranks()) *theirs.add_files() = manifest.files(rank);
        } else {
          v1::PeerRequest request;
          request.mutable_list()->set_path(address);
          request.mutable_list()->set_awaited(task_.has_rescue());
          ASSIGN_OR_RETURN(theirs, Ask(peer, request, meter));
        }
        const std::scoped_lock lock(mutex);
        for (const v1::FileRecord& file : theirs.files()) {
          // A file that several nodes wrote goes up from one, as one would win on a shared disk.
          if (is_listed ? own.erase(file.path()) > 0 : all.emplace(file.path(), file).second) {
            *shares.at(&peer).mutable_upload()->add_files() = file;
          }
        }
        return absl::OkStatus();
      },
      kMostPeersAtOnce));

  Files& files = *manifest.mutable_files();
  files.Clear();
  for (const auto& [path, file] : all) *files.Add() = file;
  if (manifest.script_ranks() == 0) {
    std::ranges::stable_sort(files, {},
                             [](const v1::FileRecord& file) { return file.path().size(); });
  }
  for (const auto& [path, file] : own) *shares[nullptr].mutable_upload()->add_files() = file;
  RETURN_IF_ERROR(InParallel(
      shares,
      [&](const auto& share) {
        const auto& [peer, request] = share;
        return peer == nullptr
                   ? UploadFiles(folder, address, request.upload().files(), storage_, meter)
                   : Ask(*peer, request, meter).status();
      },
      kMostPeersAtOnce));
  RETURN_IF_ERROR(CheckStored(store, address, files));
  if (const Path journal = JournalFile(folder.parent_path()); Exists(journal)) {
    RETURN_IF_ERROR(UploadFile(store, journal, JournalFile(address.parent_path()), "", meter));
  }
  RETURN_IF_ERROR(meter(0));
  RETURN_IF_ERROR(store.Write(address / kManifestName, EncodeManifest(manifest)));
  v1::SavedCheckpoint stored = DescribeCheckpoint(manifest, address);
  stored.set_stall_seconds(saved.stall_seconds());
  return stored;
}

void CheckpointUploader::Remove(const v1::SavedCheckpoint& saved, const Meter& meter) const {
  RemoveCheckpoint(LocalStore(), saved.checkpoint().path()).IgnoreError();
  v1::PeerRequest request;
  request.mutable_remove()->set_path(AddressOf(saved));
  InParallel(
      task_.peers(),
      [&](const v1::Peer& peer) {
        Ask(peer, request, meter).IgnoreError();
        return absl::OkStatus();
      },
      kMostPeersAtOnce)
      .IgnoreError();
}

absl::Status ServeCheckpoint(PeerChannel& channel, const v1::PeerRequest& request,
                             NodeStorage& storage, const Meter& meter) {
  const Path address = request.has_list()     ? request.list().path()
                       : request.has_upload() ? request.upload().path()
                                              : request.remove().path();
  const Path inner = address.parent_path().filename() / address.filename();
  if (!IsPlainPath(inner.native()) ||
      address.parent_path().parent_path().filename() != channel.job()) {
    return channel.SendAnswer(Invalid(address.native(), " is not a checkpoint of that job."));
  }
  const Path folder = storage.scratch().JobFolder(channel.job()) / inner;
  std::atomic<bool> listening = true;
  const Meter while_heard = [&](int64_t bytes) {
    return listening ? meter(bytes) : absl::CancelledError();
  };
  v1::PeerAnswer answer;
  std::future<absl::Status> work = std::async(std::launch::async, [&] {
    if (request.has_list())
      return ListFiles(folder, request.list().awaited(), *answer.mutable_files(), while_heard);
    if (request.has_upload())
      return UploadFiles(folder, address, request.upload().files(), storage, while_heard);
    return LocalStore().Delete(folder);
  });
  v1::PeerAnswer working;
  working.set_working(true);
  while (work.wait_for(std::chrono::milliseconds(100)) == std::future_status::timeout) {
    listening = listening && meter(0).ok() && channel.Send(working).ok();
  }
  const absl::Status status = work.get();
  return channel.SendAnswer(status, answer);
}

}  // namespace ballast
