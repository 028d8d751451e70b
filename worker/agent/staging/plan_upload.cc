#include "worker/agent/staging/plan_upload.h"

#include <fcntl.h>
#include <unistd.h>

#include "absl/strings/match.h"
#include "common/remote/file_tree.h"
#include "common/remote/inputs.h"
#include "common/storage/folder_store.h"

namespace ballast {
namespace {

// By their paths from the folder's parent, since a token set is known by its folder's name.
absl::StatusOr<std::vector<std::string>> FilesOf(const PlanField& field,
                                                 const v1::ModelSource& model) {
  const absl::StatusOr<std::vector<std::string>> there = LocalStore().Names(field.folder);
  if (absl::IsNotFound(there.status())) {
    return Invalid("No node that takes work sees ", field.folder.native(),
                   ", which the job was prepared with.");
  }
  std::vector<std::string> paths;
  if (field.is_model) {
    paths = ModelFilesIn(field.folder);
    std::erase_if(paths, [&](const std::string& path) {
      return path.ends_with(".safetensors") &&
             std::ranges::count(model.files(), path, &v1::FileRecord::path) == 0 &&
             std::ranges::count(model.adapter_files(), path, &v1::FileRecord::path) == 0;
    });
  } else {
    ASSIGN_OR_RETURN(const std::vector<ObjectStore::Object> files, LocalStore().Walk(field.folder));
    for (const ObjectStore::Object& file : files) paths.push_back(file.path);
  }
  for (std::string& path : paths) path = field.folder.filename() / path;
  return paths;
}

absl::Status NameFilesAsTheUserDoes(const v1::TokenSet& set, const StagedTask& staged) {
  constexpr int64_t kMostBytes = 256 << 20;
  const Path list = set.path() + ".files";
  if (!Exists(list)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string names, ReadFile(list, kMostBytes));
  const std::string shown = staged.Shown(names);
  return shown == names ? absl::OkStatus() : PublishFile(list, shown);
}

// Spares this node the download.
absl::Status LinkTree(const v1::FileTree& tree, const Path& from, const Path& to) {
  for (const v1::FileTree::Entry& entry : tree.entries()) {
    const Path target = to / entry.path();
    RETURN_IF_ERROR(MakeFolders(target.parent_path()));
    if (linkat(AT_FDCWD, (from / entry.path()).c_str(), AT_FDCWD, target.c_str(),
               AT_SYMLINK_FOLLOW) != 0) {
      return Errno(target.native());
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Upload> Upload(const PlanField& field, const v1::ModelSource& model,
                                  const StagedTask& staged, const NodeStorage& storage,
                                  const Meter& meter) {
  const Path parent = field.folder.parent_path();
  v1::OpenUploadRequest request;
  request.set_job_id(staged.task.job_id());
  v1::FileTree& tree = *request.mutable_tree();
  ASSIGN_OR_RETURN(std::vector<std::string> paths, FilesOf(field, model));
  ASSIGN_OR_RETURN(tree, ListTree(parent, std::move(paths), /*keep_links=*/false));
  RETURN_IF_ERROR(HashTree(parent, tree, [&](int64_t /*bytes*/) { return meter(0); }));
  v1::Upload upload;
  const absl::StatusOr<std::string> hash = UploadTree(
      storage.server(), storage.store(), parent, request, [](int64_t /*bytes*/) {}, meter);
  if (absl::StrContains(hash.status().message(), "--max-upload-size"))
    return Invalid(hash.status().message());
  ASSIGN_OR_RETURN(*upload.mutable_tree(), hash);
  upload.set_path(staged.Shown(field.folder));
  upload.set_folder(Path(upload.path()).parent_path());
  // A user's own files may be changed in place.
  if (IsWithin(field.folder.native(), storage.scratch().root().native()) ||
      (field.folder == model.folder() && !model.revision().empty())) {
    storage.scratch()
        .GetTree(
            upload.tree(), [] { return 0; },
            [&](const Path& to) { return LinkTree(tree, parent, to); })
        .IgnoreError();
  }
  return upload;
}

}  // namespace

absl::StatusOr<v1::Plan> UploadPlan(v1::Plan plan, const StagedTask& staged,
                                    const NodeStorage& storage, const Meter& meter) {
  const v1::Task& task = staged.task;
  const v1::ModelSource model = plan.model();
  if (!task.upload_only()) {
    plan.clear_uploads();
    RETURN_IF_ERROR(NameFilesAsTheUserDoes(plan.train(), staged));
  }
  for (const PlanField& field : PlanFieldsOf(plan)) {
    if (task.upload_only() && UploadOf(plan.uploads(), field.folder) != nullptr) continue;
    const auto copy = std::ranges::find_if(staged.copies, [&](const StagedTask::Copy& each) {
      return field.folder == Moved(each.upload.path(), each.upload.folder(), *each.root);
    });
    v1::Upload upload;
    if (copy != staged.copies.end()) {
      upload = copy->upload;
    } else if (task.staged() || task.upload_only() ||
               IsWithin(field.folder.native(), storage.scratch().root().native())) {
      ASSIGN_OR_RETURN(upload, Upload(field, model, staged, storage, meter));
    } else {
      continue;
    }
    *field.path = Moved(*field.path, field.folder, upload.path());
    if (UploadOf(plan.uploads(), upload.path()) == nullptr) *plan.add_uploads() = upload;
  }
  for (std::string& warning : *plan.mutable_warnings()) warning = staged.Shown(warning);
  return plan;
}

}  // namespace ballast
