#include "common/remote/inputs.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>

#include "common/storage/folder_store.h"

namespace ballast {
namespace {

using v1::Input;

constexpr std::string_view kTemplatesFolder = "additional_chat_templates";

bool Matches(std::span<const Path> pattern, std::span<const Path> path) {
  if (pattern.empty() || path.empty()) return pattern.empty() && path.empty();
  if (pattern[0] != "**") {
    return fnmatch(pattern[0].c_str(), path[0].c_str(), FNM_PERIOD | FNM_NOESCAPE) == 0 &&
           Matches(pattern.subspan(1), path.subspan(1));
  }
  if (Matches(pattern.subspan(1), path)) return true;
  return !path[0].native().starts_with('.') &&
         ((pattern.size() == 1 && path.size() == 1) || Matches(pattern, path.subspan(1)));
}

}  // namespace

std::vector<InputField> InputFieldsOf(v1::JobSpec& spec) {
  std::vector<InputField> fields;
  const auto add = [&](std::string_view name, std::string* path, Input::Kind kind) {
    if (path->starts_with('/') || IsS3(*path)) fields.emplace_back(name, path, kind);
  };
  if (spec.has_data()) {
    v1::DataSpec& data = *spec.mutable_data();
    for (std::string& path : *data.mutable_train()) add("data.train", &path, Input::FILES);
    for (std::string& path : *data.mutable_validation())
      add("data.validation", &path, Input::FILES);
    for (auto& [name, source] : *data.mutable_sources()) {
      for (auto* paths : {source.mutable_train(), source.mutable_validation()}) {
        for (std::string& path : *paths) add("data.sources", &path, Input::FILES);
      }
    }
    if (data.has_template_()) add("data.template", data.mutable_template_(), Input::FILES);
    if (data.has_tokenizer()) add("data.tokenizer", data.mutable_tokenizer(), Input::MODEL);
  }
  if (spec.model().has_path())
    add("model.path", spec.mutable_model()->mutable_path(), Input::MODEL);
  if (spec.model().has_adapter()) {
    add("model.adapter", spec.mutable_model()->mutable_adapter(), Input::MODEL);
  }
  if (spec.checkpoint().has_resume_from()) {
    add("checkpoint.resume_from", spec.mutable_checkpoint()->mutable_resume_from(),
        Input::CHECKPOINT);
  }
  if (spec.has_workdir()) add("workdir", spec.mutable_workdir(), Input::CODE);
  return fields;
}

std::vector<PlanField> PlanFieldsOf(v1::Plan& plan) {
  std::vector<PlanField> fields;
  if (!plan.has_train()) return fields;
  v1::ModelSource& model = *plan.mutable_model();
  for (std::string* path : {model.mutable_folder(), model.mutable_adapter_folder()}) {
    if (!path->empty()) fields.emplace_back(path, *path, true);
  }
  // Each lies in an entry of the cache.
  for (std::string* path :
       {plan.mutable_train()->mutable_path(), plan.mutable_tokenizer_folder(),
        plan.has_validation() ? plan.mutable_validation()->mutable_path() : nullptr}) {
    if (path != nullptr && !path->empty()) fields.emplace_back(path, Path(*path).parent_path());
  }
  return fields;
}

bool IsUploaded(v1::Plan plan) {
  return std::ranges::all_of(PlanFieldsOf(plan), [&](const PlanField& field) {
    return UploadOf(plan.uploads(), field.folder) != nullptr;
  });
}

const v1::Upload* UploadOf(const Uploads& uploads, const std::string& path) {
  const auto found = std::ranges::find(uploads, path, &v1::Upload::path);
  return found == uploads.end() ? nullptr : &*found;
}

std::string Moved(const std::string& path, const Path& from, const Path& to) {
  if (!IsWithin(path, from.native())) return path;
  if (path == from.native()) return to;
  return to / path.substr(from.native().size() + (from == "/" ? 0 : 1));
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): it may be one of those that change.
void MovePlan(v1::Plan& plan, v1::Upload upload, const Path& root) {
  for (const PlanField& field : PlanFieldsOf(plan)) {
    if (field.folder == upload.path()) *field.path = Moved(*field.path, upload.folder(), root);
  }
  for (v1::Upload& each : *plan.mutable_uploads()) {
    if (each.path() != upload.path()) continue;
    each.set_path(Moved(upload.path(), upload.folder(), root));
    each.set_folder(root);
  }
}

std::vector<std::string> ModelFilesAmong(std::vector<std::string> paths) {
  // Without safetensors they are kept, so that the refusal can name them.
  const bool has_weights = std::ranges::any_of(paths, [](const Path& path) {
    return !path.has_parent_path() && path.extension() == ".safetensors";
  });
  constexpr std::array kOtherWeights = {".bin",  ".pt", ".pth", ".ckpt",   ".pkl",    ".gguf",
                                        ".onnx", ".h5", ".ot",  ".tflite", ".msgpack"};
  std::erase_if(paths, [&](const Path& path) {
    return path.filename().native().starts_with('.') ||
           (path.has_parent_path() && path.parent_path() != kTemplatesFolder) ||
           (has_weights && std::ranges::count(kOtherWeights, path.extension().native()) > 0);
  });
  return paths;
}

std::vector<std::string> ModelFilesIn(const Path& folder) {
  std::vector<std::string> paths;
  for (const Path inner : {std::string_view(), kTemplatesFolder}) {
    for (const std::string& name :
         LocalStore().Names(folder / inner).value_or(std::vector<std::string>())) {
      std::error_code ignored;
      if (is_regular_file(folder / inner / name, ignored)) paths.push_back(inner / name);
    }
  }
  return ModelFilesAmong(std::move(paths));
}

bool MatchesGlob(const Path& pattern, const Path& path) {
  return Matches(std::vector<Path>(pattern.begin(), pattern.end()),
                 std::vector<Path>(path.begin(), path.end()));
}

std::optional<Input::Stamp> StampOf(const Path& path) {
  // NFS looks a file up anew only when it is opened.
  const Fd file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
  struct stat info{};
  if (!file.valid() || fstat(file.get(), &info) != 0) return std::nullopt;
  Input::Stamp stamp;
  stamp.set_path(path);
  stamp.set_inode(info.st_ino);
  stamp.set_modify_seconds(info.st_mtim.tv_sec);
  return stamp;
}

bool Sees(const Input& input) {
  if (input.stamps().empty()) return Exists(input.path());
  return std::ranges::all_of(input.stamps(), [](const Input::Stamp& theirs) {
    const std::optional<Input::Stamp> ours = StampOf(theirs.path());
    // A file that is being written to, such as a running job's log, is later here by now.
    constexpr int64_t kLeeway = 60;
    return ours && ours->inode() == theirs.inode() &&
           ours->modify_seconds() >= theirs.modify_seconds() &&
           ours->modify_seconds() - kLeeway <= theirs.modify_seconds();
  });
}

}  // namespace ballast
