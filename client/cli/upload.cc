#include "client/cli/upload.h"

#include "absl/strings/str_join.h"
#include "client/cli/code_files.h"
#include "client/cli/transfer_progress.h"
#include "common/base/proto_json.h"
#include "common/remote/file_tree.h"
#include "common/storage/folder_store.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;
using v1::Input;

// More is taken for a mistake, such as a virtual environment or old checkpoints.
constexpr int64_t kMaxCodeBytes = 1 << 30;

// An input's files, by their paths from `folder`.
struct Selection {
  Path folder;
  std::vector<std::string> paths = {};
};

bool IsFolder(const Path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

// As the preparation reads a glob: folders that exist are literal.
Selection MatchFiles(const Path& pattern) {
  Selection found{.folder = pattern.parent_path()};
  if (Exists(pattern)) {
    if (!IsFolder(pattern)) found.paths.push_back(pattern.filename());
    return found;
  }
  while (!IsFolder(found.folder)) found.folder = found.folder.parent_path();
  const Path rest = pattern.lexically_relative(found.folder);
  if (rest.native().find_first_of("*?[") == std::string::npos) return found;
  const std::vector<Path> parts(rest.begin(), rest.end());
  const auto fixed = std::ranges::find(parts, "**") - parts.begin();
  std::error_code error;
  constexpr auto kOptions = fs::directory_options::follow_directory_symlink |
                            fs::directory_options::skip_permission_denied;
  for (fs::recursive_directory_iterator entry(found.folder, kOptions, error), end; entry != end;
       entry.increment(error)) {
    const Path path = entry->path().lexically_relative(found.folder);
    if (entry.depth() < fixed && (entry.depth() + 1 == std::ssize(parts) ||
                                  !MatchesGlob(parts[entry.depth()], path.filename()))) {
      entry.disable_recursion_pending();
    }
    if (MatchesGlob(rest, path) && !IsFolder(entry->path())) found.paths.push_back(path);
  }
  return found;
}

// For a folder, only what lies at its top, since it may be large and need no upload.
Selection Glance(const Input& input) {
  if (input.kind() == Input::FILES) return MatchFiles(input.path());
  Selection found{.folder = input.path()};
  if (!IsFolder(found.folder)) return found;
  found.paths = LocalStore().Names(found.folder).value_or(std::vector<std::string>());
  found.paths.emplace_back(".");
  return found;
}

void Stamp(Input& input) {
  const Selection found = Glance(input);
  auto& stamps = *input.mutable_stamps();
  for (const std::string& path : found.paths) {
    std::error_code ignored;
    const Path file = found.folder / path;
    if (AsUtf8(path) != path || !(IsFolder(file) || fs::is_regular_file(file, ignored))) continue;
    if (const std::optional<Input::Stamp> stamp = StampOf(file)) *stamps.Add() = *stamp;
  }
  // The newest are the likeliest to differ from a copy.
  std::ranges::sort(stamps, std::greater(), &Input::Stamp::modify_seconds);
  while (stamps.size() > kMostStamps) stamps.RemoveLast();
}

absl::StatusOr<Selection> Select(const Input& input) {
  if (input.kind() == Input::FILES) return MatchFiles(input.path());
  Selection found{.folder = input.path()};
  if (input.kind() == Input::MODEL) {
    found.paths = ModelFilesIn(found.folder);
  } else if (input.kind() == Input::CODE) {
    ASSIGN_OR_RETURN(found.paths, ListCode(found.folder, kMostTreeEntries));
  } else {
    std::error_code error;
    for (fs::recursive_directory_iterator entry(found.folder, error), end; entry != end;
         entry.increment(error)) {
      if (!IsFolder(entry->path()))
        found.paths.push_back(entry->path().lexically_relative(found.folder));
    }
  }
  return found;
}

absl::StatusOr<v1::Upload> Upload(Client& client, const Input& input) {
  ASSIGN_OR_RETURN(Selection found, Select(input));
  const bool is_code = input.kind() == Input::CODE;
  const std::string advice = is_code ? " Name what the job does not need in .ballastignore." : "";
  v1::OpenUploadRequest request;
  absl::StatusOr<v1::FileTree> tree = ListTree(found.folder, std::move(found.paths), is_code);
  if (!tree.ok()) return Invalid(tree.status().message(), advice);
  const int64_t bytes = BytesOf(*tree);
  if (is_code && bytes > kMaxCodeBytes) {
    return Invalid("workdir: ", input.path(), " has ", FormatBytes(bytes), ", past the limit of ",
                   FormatBytes(kMaxCodeBytes), ".", advice);
  }
  RETURN_IF_ERROR(client.Transfer([&](ServerStore& server, const Meter& /*meter*/) -> absl::Status {
    ASSIGN_OR_RETURN(const v1::StorageInfo storage,
                     server.Call(&ServerStore::Stub::GetStorage, {}));
    if (bytes <= storage.max_upload_bytes()) return absl::OkStatus();
    return Invalid(input.path(), " has ", FormatBytes(bytes),
                   ", past the server's --max-upload-size of ",
                   FormatBytes(storage.max_upload_bytes()), ".");
  }));
  TransferProgress reading("Reading " + input.path(), bytes);
  RETURN_IF_ERROR(HashTree(found.folder, *tree, reading.Metering()));
  *request.mutable_tree() = *std::move(tree);
  v1::Upload upload;
  upload.set_path(input.path());
  upload.set_folder(found.folder);
  RETURN_IF_ERROR(client.Transfer([&](ServerStore& server, const Meter& meter) -> absl::Status {
    std::optional<TransferProgress> progress;
    const auto begin = [&](int64_t missing) {
      progress.emplace("Uploading " + input.path(), missing);
      if (missing == 0) return;
      WriteLine(stderr, absl::StrCat("Uploading ", input.path(), " (", FormatBytes(missing),
                                     missing < bytes ? " of " + FormatBytes(bytes) : "", ")."));
    };
    ASSIGN_OR_RETURN(*upload.mutable_tree(),
                     UploadTree(server, server, found.folder, request, begin,
                                [&](int64_t more) { return progress->Metering(meter)(more); }));
    return absl::OkStatus();
  }));
  return upload;
}

absl::Status CheckAreHere(v1::JobSpec spec, const v1::Inputs& wanted) {
  // The job before it may be what makes them.
  if (spec.has_after()) return absl::OkStatus();
  std::vector<std::string> missing;
  for (const InputField& field : InputFieldsOf(spec)) {
    if (std::ranges::count(wanted.inputs(), *field.path, &Input::path) == 0) continue;
    std::error_code error;
    if (fs::exists(*field.path, error) || error ||
        (field.kind == Input::FILES && !MatchFiles(*field.path).paths.empty()))
      continue;
    missing.push_back(absl::StrCat(
        field.name, field.kind == Input::FILES ? ": no file matches " : ": there is no folder ",
        *field.path, "."));
  }
  return missing.empty() ? absl::OkStatus() : Invalid(absl::StrJoin(missing, "\n"));
}

}  // namespace

absl::Status ProvideInputs(Client& client, const v1::ListInputsRequest& request, Uploads& uploads) {
  v1::Inputs inputs;
  RETURN_IF_ERROR(client.Transfer([&](ServerStore& server, const Meter& /*meter*/) -> absl::Status {
    ASSIGN_OR_RETURN(inputs, server.Call(&ServerStore::Stub::ListInputs, request));
    if (client.is_local()) return CheckAreHere(request.spec(), std::exchange(inputs, {}));
    google::protobuf::erase_if(*inputs.mutable_inputs(), [&](const Input& each) {
      return UploadOf(uploads, each.path()) != nullptr;
    });
    std::ranges::for_each(*inputs.mutable_inputs(), Stamp);
    // What is not here is meant for the nodes.
    google::protobuf::erase_if(*inputs.mutable_inputs(),
                               [](const Input& each) { return each.stamps().empty(); });
    if (inputs.inputs().empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(inputs, server.Call(&ServerStore::Stub::ProbeInputs, inputs));
    return absl::OkStatus();
  }));
  for (const Input& input : inputs.inputs()) {
    ASSIGN_OR_RETURN(*uploads.Add(), Upload(client, input));
  }
  return absl::OkStatus();
}

}  // namespace ballast
