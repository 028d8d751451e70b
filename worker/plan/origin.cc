#include "worker/plan/origin.h"

#include <sys/wait.h>

#include <set>

#include "absl/cleanup/cleanup.h"
#include "common/base/status.h"
#include "common/checkpoint/manifest.h"
#include "common/ipc/process.h"
#include "common/storage/folder_store.h"
#include "common/storage/job_folder.h"

namespace ballast {

namespace {

// An earlier preparation may have left a part of it.
absl::Status LinkFolder(const Path& from, const Path& to) {
  ASSIGN_OR_RETURN(const std::vector<ObjectStore::Object> files, LocalStore().Walk(from));
  RETURN_IF_ERROR(LocalStore().Delete(to));
  for (const ObjectStore::Object& file : files)
    RETURN_IF_ERROR(LinkOrCopy(from / file.path, to / file.path));
  return absl::OkStatus();
}

absl::Status Blamed(const absl::Status& status) {
  if (status.ok() || absl::IsUnavailable(status)) return status;
  return Invalid("The files of the job that this one starts from cannot be used: ",
                 status.message());
}

}  // namespace

absl::StatusOr<v1::Plan> InheritPlan(const v1::PlanRequest& request) {
  v1::Plan plan = request.origin().plan();
  plan.clear_uploads();
  std::set<Path> linked;
  const auto take = [&](std::string& path, const Path& entry) -> absl::Status {
    const Path ours = Path(request.inputs_folder()) / entry.filename();
    path = entry == path ? ours : ours / Path(path).filename();
    return linked.insert(ours).second ? Blamed(LinkFolder(entry, ours)) : absl::OkStatus();
  };
  for (std::string* path :
       {plan.mutable_train()->mutable_path(), plan.mutable_tokenizer_folder(),
        plan.has_validation() ? plan.mutable_validation()->mutable_path() : nullptr}) {
    if (path != nullptr && !path->empty()) RETURN_IF_ERROR(take(*path, Path(*path).parent_path()));
  }
  if (request.spec().model().has_job()) {
    RETURN_IF_ERROR(take(*plan.mutable_model()->mutable_folder(), plan.model().folder()));
  }
  return plan;
}

absl::StatusOr<v1::SavedCheckpoint> InheritCheckpoint(const v1::PlanRequest& request,
                                                      const v1::Plan& plan) {
  const Path from = request.origin().checkpoint();
  absl::StatusOr<v1::Manifest> manifest = ReadManifest(from);
  RETURN_IF_ERROR(Blamed(manifest.status()));
  // Its spec stays, so that other settings take effect as they would on a resume.
  manifest->set_job_id(request.job_id());
  manifest->set_attempt(0);
  manifest->set_parent(from);
  *manifest->mutable_state() = StateToResume(*manifest, manifest->spec(), plan);
  // The checkpoints that earned them are another job's.
  manifest->mutable_state()->clear_best_losses();
  if (!HaveSameValidation(manifest->plan(), plan)) manifest->clear_validation_loss();
  *manifest->mutable_plan() = plan;
  const Path folder = CheckpointFolder(request.folder(), manifest->state().step());
  RETURN_IF_ERROR(Blamed(CopyCheckpoint(from, folder, *manifest)));
  return DescribeCheckpoint(*manifest, folder);
}

absl::StatusOr<std::string> InheritModel(const v1::PlanRequest& request) {
  std::string model = Path(request.inputs_folder()) / "model";
  if (Exists(model)) return model;
  // The manifest must name the plan's files as this node has them.
  const Path source = Path(request.folder()) / "origin";
  const absl::Cleanup remove = [&] { LocalStore().Delete(source).IgnoreError(); };
  absl::StatusOr<v1::Manifest> manifest = ReadManifest(request.origin().checkpoint());
  RETURN_IF_ERROR(Blamed(manifest.status()));
  *manifest->mutable_plan() = request.origin().plan();
  RETURN_IF_ERROR(Blamed(CopyCheckpoint(request.origin().checkpoint(), source, *manifest)));
  RETURN_IF_ERROR(MakeFolders(request.inputs_folder()));
  const v1::ModelSpec& spec = manifest->spec().model();
  ASSIGN_OR_RETURN(
      const pid_t pid,
      Spawn({.arguments = {TrainerProgram(), "export", source, model, "auto",
                           spec.has_lora() || spec.has_adapter() ? "merged" : "plain"}}));
  const int status = WaitFor(pid);
  if (status == 0) return model;
  const std::string what = absl::StrCat("model.job: the export of its model ", DescribeExit(status),
                                        ". `ballast logs` says why.");
  return WIFEXITED(status) && WEXITSTATUS(status) == 2 ? Invalid(what)
                                                       : absl::UnavailableError(what);
}

}  // namespace ballast
