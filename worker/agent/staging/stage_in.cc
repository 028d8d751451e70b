#include "worker/agent/staging/stage_in.h"

#include "absl/strings/str_replace.h"
#include "common/base/parallel.h"
#include "common/checkpoint/manifest.h"
#include "common/job/abilities.h"
#include "common/job/command_job.h"
#include "common/remote/file_tree.h"
#include "common/remote/s3_inputs.h"
#include "common/storage/job_folder.h"
#include "worker/agent/snapshots/shard_exchange.h"
#include "worker/agent/staging/workdir.h"

namespace ballast {
namespace {

// One that is being uploaded, the newest, and one that is being written.
constexpr int kCheckpointsOnScratch = 3;

// Keeps the codes that StageIn gives a meaning for those that have it.
absl::Status AsPassing(const absl::Status& status) {
  return absl::IsDataLoss(status) || absl::IsAborted(status)
             ? absl::UnavailableError(status.message())
             : status;
}

class Stager {
 public:
  Stager(const v1::Task& task, const NodeStorage& storage, const Meter& meter)
      : task_(task),
        storage_(storage),
        meter_(meter),
        folder_(storage.scratch().JobFolder(task.job_id())),
        staged_{.task = task} {}

  absl::StatusOr<StagedTask> Run(const std::string& secret, const SnapshotStore& snapshots) {
    if (const absl::Status entered = storage_.scratch().Enter(task_.job_id()); !entered.ok()) {
      return task_.snapshot_shards() > 0 ? absl::AbortedError(entered.message())
                                         : absl::ResourceExhaustedError(entered.message());
    }
    RETURN_IF_ERROR(LocalStore().Delete(folder_ / "restore"));
    RETURN_IF_ERROR(LocalStore().Delete(folder_ / "fetched"));
    if (task_.staged()) MoveToScratch();
    v1::Task& local = staged_.task;
    if (task_.has_prepare()) {
      if (!task_.upload_only()) RETURN_IF_ERROR(AsPassing(FetchInputs(*local.mutable_prepare())));
      return std::move(staged_);
    }
    v1::Assignment& attempt =
        task_.has_train() ? *local.mutable_train() : *local.mutable_rescue()->mutable_assignment();
    if (task_.has_train()) {
      RETURN_IF_ERROR(AsPassing(FetchPlan(*attempt.mutable_plan())));
      RETURN_IF_ERROR(AsPassing(FetchWorkdir(*attempt.mutable_spec())));
    }
    if (task_.snapshot_shards() > 0) {
      RETURN_IF_ERROR(FetchSnapshot(attempt, secret, snapshots));
    } else if (task_.staged() && !attempt.has_snapshot() && !attempt.checkpoint().empty()) {
      RETURN_IF_ERROR(FetchCheckpoint(attempt));
    }
    if (task_.staged()) {
      RETURN_IF_ERROR(Reserve((task_.has_train() ? kCheckpointsOnScratch : 1) * OwnShare(attempt)));
    }
    return std::move(staged_);
  }

 private:
  absl::Status Reserve(int64_t bytes) const {
    return storage_.scratch().Reserve(task_.job_id(), bytes);
  }
  auto Reserver() const {
    return [this](int64_t bytes) { return Reserve(bytes); };
  }
  int OwnRanks() const {
    return task_.has_rescue() ? task_.rescue().ranks() : task_.devices_size();
  }
  int64_t OwnShare(const v1::Assignment& attempt) const {
    return attempt.plan().checkpoint_bytes() / attempt.spec().resources().ranks() * OwnRanks();
  }

  void MoveToScratch() {
    v1::Task& local = staged_.task;
    const auto move = [&](std::string* path) { *path = Moved(*path, task_.job_folder(), folder_); };
    local.set_job_folder(folder_);
    staged_.names.emplace_back(folder_, task_.job_folder());
    // What earlier tasks could not upload is of no more use.
    for (const std::string_view prefix : {kAttemptPrefix, kTaskPrefix}) {
      for (const auto& [number, folder] : NumberedFoldersIn(LocalStore(), folder_, prefix)) {
        for (const auto& [step, save] : CheckpointFoldersIn(LocalStore(), folder)) {
          LocalStore().Delete(save).IgnoreError();
        }
      }
    }
    if (task_.has_train()) move(local.mutable_train()->mutable_folder());
    if (task_.has_rescue()) move(local.mutable_rescue()->mutable_folder());
    if (!task_.has_prepare()) return;
    v1::PlanRequest& request = *local.mutable_prepare();
    move(request.mutable_folder());
    move(request.mutable_inputs_folder());
    request.set_cache_folder(storage_.scratch().Cache());
    request.set_cache_limit_bytes(
        std::min(request.cache_limit_bytes(), storage_.scratch().Limit() / 4));
  }

  absl::StatusOr<Path> Fetch(const v1::Upload& upload) {
    if (!IsSha256(upload.tree())) return Invalid("The upload of ", upload.path(), " has no hash.");
    v1::FileTree tree;
    const auto size = [&]() -> absl::StatusOr<int64_t> {
      ASSIGN_OR_RETURN(tree, ReadTree(storage_.store(), task_.storage(), upload.tree()));
      return BytesOf(tree);
    };
    const auto fill = [&](const Path& to) {
      return DownloadTree(storage_.store(), task_.storage(), tree, to, meter_);
    };
    ASSIGN_OR_RETURN(const ScratchSpace::Tree root,
                     storage_.scratch().GetTree(upload.tree(), size, fill));
    staged_.copies.emplace_back(upload, root);
    staged_.names.emplace_back(*root, upload.folder() == "/" ? "" : upload.folder());
    return *root;
  }

  absl::Status FetchPlan(v1::Plan& plan) {
    for (const v1::Upload& upload : Uploads(plan.uploads())) {
      ASSIGN_OR_RETURN(const Path root, Fetch(upload));
      MovePlan(plan, upload, root);
    }
    return absl::OkStatus();
  }

  absl::Status FetchOrigin(v1::Origin& origin, const Path& fetched) {
    RETURN_IF_ERROR(FetchPlan(*origin.mutable_plan()));
    if (!task_.staged()) return absl::OkStatus();
    std::vector<PlanField> fields = PlanFieldsOf(*origin.mutable_plan());
    fields.emplace_back(origin.mutable_checkpoint(), origin.checkpoint());
    for (const PlanField& field : fields) {
      if (!IsWithin(field.folder.native(), task_.storage())) continue;
      const Path copy = fetched / field.folder.filename();
      *field.path = Moved(*field.path, field.folder, copy);
      if (Exists(copy)) continue;
      staged_.names.emplace_back(copy, field.folder);
      // The preparation says what is wrong with one that is not there.
      const absl::Status got = DownloadFolder(storage_.store(), field.folder, copy, meter_);
      if (!absl::IsNotFound(got)) RETURN_IF_ERROR(got);
    }
    return absl::OkStatus();
  }

  absl::Status FetchInputs(v1::PlanRequest& request) {
    if (request.has_previous()) RETURN_IF_ERROR(FetchPlan(*request.mutable_previous()));
    const Path fetched = folder_ / "fetched";
    staged_.names.emplace_back(fetched / "s3" / "", kS3Scheme);
    if (request.has_origin())
      RETURN_IF_ERROR(FetchOrigin(*request.mutable_origin(), fetched / "origin"));
    if (request.has_origin() && !request.origin().is_model()) return absl::OkStatus();
    for (const InputField& field : InputFieldsOf(*request.mutable_spec())) {
      const bool is_fixed = field.name.starts_with("model.") || field.name == "data.train" ||
                            field.name == "data.sources" || field.kind == v1::Input::CHECKPOINT;
      if (field.kind == v1::Input::CODE || (request.has_previous() && is_fixed)) continue;
      if (const v1::Upload* upload = UploadOf(task_.uploads(), *field.path)) {
        ASSIGN_OR_RETURN(const Path root, Fetch(*upload));
        *field.path = Moved(*field.path, upload->folder(), root);
      } else if (task_.staged() && field.kind == v1::Input::CHECKPOINT &&
                 IsWithin(*field.path, task_.storage())) {
        const Path address = std::exchange(*field.path, fetched / "checkpoint");
        staged_.names.emplace_back(*field.path, address);
        // The preparation says what is wrong with one that is not there.
        const absl::Status got = DownloadFolder(storage_.store(), address, *field.path, meter_);
        if (!absl::IsNotFound(got)) RETURN_IF_ERROR(got);
      } else if (IsS3(*field.path)) {
        RETURN_IF_ERROR(FetchS3Input(storage_.inputs(), field, fetched / "s3", Reserver(), meter_));
      }
    }
    return FetchWorkdir(*request.mutable_spec());
  }

  absl::Status FetchWorkdir(v1::JobSpec& spec) {
    if (!AbilitiesOf(spec).runs_user_code) return absl::OkStatus();
    const Path lasting = LastingFolder(staged_.task.job_folder());
    if (task_.staged()) {
      staged_.lasting.emplace(storage_.store(), lasting, LastingFolder(task_.job_folder()));
      RETURN_IF_ERROR(staged_.lasting->Download(Reserver(), meter_));
    }
    const v1::Upload* upload = UploadOf(task_.uploads(), spec.workdir());
    if (upload == nullptr) return absl::OkStatus();
    spec.set_workdir(UploadedWorkdir(lasting));
    if (!task_.staged() && task_.first_rank() != 0) return absl::OkStatus();
    ASSIGN_OR_RETURN(const Path root, Fetch(*upload));
    ASSIGN_OR_RETURN(const std::vector<std::string> added, FillWorkdir(root, lasting));
    for (const std::string& path : added) {
      if (staged_.lasting) staged_.lasting->Skip(path);
    }
    return absl::OkStatus();
  }

  // A script may read any of them.
  std::vector<int> OwnShards(const v1::Assignment& attempt, int shards) const {
    const bool reads_all = task_.has_train() && AbilitiesOf(attempt.spec()).runs_user_code;
    std::vector<int> own;
    for (int shard = 0; shard < shards; ++shard) {
      const int index =
          ReaderOfShard(shard, shards, attempt.spec().resources().ranks()) - task_.first_rank();
      if (reads_all || (index >= 0 && index < OwnRanks())) own.push_back(shard);
    }
    return own;
  }

  absl::Status FetchSnapshot(v1::Assignment& attempt, const std::string& secret,
                             const SnapshotStore& snapshots) {
    const Path folder = folder_ / "restore";
    attempt.set_restore_folder(folder);
    attempt.set_restore_shards(task_.snapshot_shards());
    absl::Status status = Reserve(OwnShare(attempt));
    status.Update(MakeFolder(folder));
    if (status.ok()) {
      status = InParallel(OwnShards(attempt, task_.snapshot_shards()), [&](int shard) {
        return FetchShard(task_, secret, attempt.snapshot(), shard, snapshots,
                          ShardFile(folder, shard), meter_);
      });
    }
    if (status.ok()) return status;
    return absl::AbortedError(
        absl::StrCat("the snapshot could not be fetched: ", status.message()));
  }

  absl::Status FetchCheckpoint(v1::Assignment& attempt) {
    const Path address = attempt.checkpoint();
    const Path folder = folder_ / "restore";
    ObjectStore& store = storage_.store();
    ASSIGN_OR_RETURN(const v1::Manifest manifest, ReadManifest(address, store));
    attempt.set_restore_folder(folder);
    attempt.set_restore_shards(manifest.files_size());
    staged_.names.emplace_back(folder, address);
    const std::vector<int> own = OwnShards(attempt, manifest.files_size());
    int64_t bytes = 0;
    for (const int index : own) bytes += manifest.files(index).bytes();
    RETURN_IF_ERROR(Reserve(bytes));
    RETURN_IF_ERROR(MakeFolder(folder));
    RETURN_IF_ERROR(InParallel(own, [&](int index) {
      const v1::FileRecord& file = manifest.files(index);
      const auto download = [&] {
        return DownloadFile(store, address / file.path(), file.bytes(), folder / file.path(),
                            file.checksum(), meter_);
      };
      absl::Status got = download();
      // Once may have been the network.
      if (absl::IsDataLoss(got)) got = download();
      return absl::IsNotFound(got) ? store.Missing(address / *Path(file.path()).begin()) : got;
    }));
    return PublishFile(folder / kManifestName, EncodeManifest(manifest));
  }

  const v1::Task& task_;
  const NodeStorage& storage_;
  const Meter& meter_;
  Path folder_;
  StagedTask staged_;
};

}  // namespace

std::string StagedTask::Shown(std::string text) const {
  // Where several match at one place, the longest wins.
  absl::StrReplaceAll(names, &text);
  return text;
}

bool NeedsStaging(const v1::Task& task) {
  v1::JobSpec spec = task.prepare().spec();
  return task.staged() || task.upload_only() || task.snapshot_shards() > 0 ||
         (!task.has_rescue() && !task.uploads().empty()) ||
         !task.train().plan().uploads().empty() || !task.prepare().previous().uploads().empty() ||
         !task.prepare().origin().plan().uploads().empty() ||
         std::ranges::any_of(InputFieldsOf(spec),
                             [](const InputField& field) { return IsS3(*field.path); });
}

absl::StatusOr<StagedTask> StageIn(const v1::Task& task, const std::string& secret,
                                   const NodeStorage& storage, const SnapshotStore& snapshots,
                                   const Meter& meter) {
  return Stager(task, storage, meter).Run(secret, snapshots);
}

}  // namespace ballast
