#include "client/cli/download.h"

#include "client/cli/transfer_progress.h"
#include "common/checkpoint/manifest.h"
#include "common/ipc/process.h"
#include "common/job/command_job.h"
#include "common/job/plan_child.h"
#include "common/job/records.h"
#include "common/remote/file_tree.h"
#include "common/remote/inputs.h"
#include "common/storage/job_folder.h"

namespace ballast {
namespace {

absl::Status FetchCheckpoint(Client& client, const v1::Checkpoint& checkpoint, const Path& to) {
  Path address = checkpoint.path();
  RETURN_IF_ERROR(MakeFolders(to));
  TransferProgress progress(absl::StrCat("Downloading step ", checkpoint.step()),
                            BytesOf(checkpoint));
  for (const v1::FileRecord& file : checkpoint.files()) {
    if (!IsPlainPath(file.path())) return Invalid(file.path(), " is not a checkpoint's file.");
    RETURN_IF_ERROR(client.Transfer([&](ServerStore& server, const Meter& meter) {
      return DownloadFile(server, address / file.path(), file.bytes(), to / file.path(),
                          file.checksum(), progress.Metering(meter));
    }));
  }
  return client.Transfer([&](ServerStore& server, const Meter& /*meter*/) -> absl::Status {
    ASSIGN_OR_RETURN(const v1::Manifest manifest, ReadManifest(address, server));
    return PublishFile(to / kManifestName, EncodeManifest(manifest));
  });
}

absl::Status FetchFolder(Client& client, const Path& address, const Path& to) {
  TransferProgress progress("Downloading " + address.native(), 0);
  return client.Transfer([&](ServerStore& server, const Meter& meter) {
    return DownloadFolder(server, address, to, progress.Metering(meter));
  });
}

absl::Status FetchUpload(Client& client, const v1::Upload& upload, const Path& to) {
  return client.Transfer([&](ServerStore& server, const Meter& meter) -> absl::Status {
    ASSIGN_OR_RETURN(const v1::StorageInfo storage,
                     server.Call(&ServerStore::Stub::GetStorage, {}));
    ASSIGN_OR_RETURN(const v1::FileTree tree, ReadTree(server, storage.address(), upload.tree()));
    TransferProgress progress("Downloading " + upload.path(), BytesOf(tree));
    RETURN_IF_ERROR(LocalStore().Delete(to));
    return DownloadTree(server, storage.address(), tree, to, progress.Metering(meter));
  });
}

// Returns its folder here.
absl::StatusOr<std::string> FetchFromHub(const v1::Manifest& manifest) {
  v1::PlanRequest request;
  request.set_model_only(true);
  v1::ModelSpec& model = *request.mutable_spec()->mutable_model() = manifest.spec().model();
  model.set_revision(manifest.plan().model().revision());
  model.clear_adapter();
  std::string folder;
  RETURN_IF_ERROR(
      AskChild({SiblingProgram("ballast-prepare")}, request, [&](v1::PlanReport& report) {
        if (report.has_progress()) WriteLine(stderr, report.progress());
        folder = report.model().folder();
        return report.has_model();
      }));
  return folder;
}

}  // namespace

absl::StatusOr<Path> FetchForExport(Client& client, const v1::Job& job,
                                    const v1::Checkpoint& checkpoint, bool whole_model,
                                    const Path& scratch) {
  Path address = checkpoint.path();
  Path folder = scratch / "job" / "attempt" / "checkpoint";
  const bool in_place = Exists(address);
  if (!in_place) RETURN_IF_ERROR(FetchCheckpoint(client, checkpoint, folder));
  absl::StatusOr<v1::Manifest> manifest = ReadManifest(in_place ? address : folder);
  // The export says what is wrong with it.
  if (in_place && (!manifest.ok() || manifest->plan().uploads().empty())) return address;
  RETURN_IF_ERROR(manifest.status());
  v1::Plan& plan = *manifest->mutable_plan();
  FollowStorage(Path(job.folder()).parent_path(), plan);
  const v1::ModelSpec& spec = manifest->spec().model();
  const bool needs_base =
      whole_model && (spec.has_lora() || spec.has_adapter() || plan.model().has_module());
  for (const PlanField& field : PlanFieldsOf(plan)) {
    const bool is_base = field.path == plan.mutable_model()->mutable_folder();
    if (is_base ? !needs_base : field.path != plan.mutable_tokenizer_folder()) continue;
    const Path to = scratch / (is_base ? "base" : "tokenizer");
    if (const v1::Upload* upload = UploadOf(plan.uploads(), field.folder)) {
      RETURN_IF_ERROR(FetchUpload(client, *upload, to));
      *field.path = Moved(*field.path, upload->folder(), to);
    } else if (Exists(*field.path)) {
      continue;
    } else if (!is_base) {
      RETURN_IF_ERROR(FetchFolder(client, std::exchange(*field.path, to), to));
    } else if (!plan.model().revision().empty()) {
      ASSIGN_OR_RETURN(*field.path, FetchFromHub(*manifest));
    } else {
      return Invalid("This export needs the base model, which only the nodes see, at ", *field.path,
                     ". Export on one of them, or put a copy at that path here.");
    }
  }
  RETURN_IF_ERROR(MakeFolders(folder));
  for (const v1::FileRecord& file : manifest->files()) {
    if (in_place) std::filesystem::create_symlink(address / file.path(), folder / file.path());
  }
  RETURN_IF_ERROR(PublishFile(folder / kManifestName, EncodeManifest(*manifest)));
  return folder;
}

absl::Status FetchCommandFiles(Client& client, const v1::Job& job,
                               const std::optional<v1::Checkpoint>& checkpoint, const Path& to) {
  RETURN_IF_ERROR(MakeFolders(LastingFolder(to)));
  const absl::Status lasting = FetchFolder(client, LastingFolder(job.folder()), LastingFolder(to));
  if (!absl::IsNotFound(lasting)) RETURN_IF_ERROR(lasting);
  return checkpoint ? FetchCheckpoint(client, *checkpoint, to / "checkpoint") : absl::OkStatus();
}

}  // namespace ballast
