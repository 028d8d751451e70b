#include "common/checkpoint/script_checkpoint.h"

#include <fcntl.h>

#include <algorithm>

#include "common/base/proto_json.h"
#include "common/base/units.h"
#include "common/job/command_job.h"
#include "common/job/spec.h"
#include "common/storage/checksum.h"
#include "common/storage/job_folder.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSourceField = "checkpoint.resume_from: ";

// The files' paths from `folder`, in order. Folders are synced on the way.
absl::StatusOr<std::vector<std::string>> ListFiles(const Path& folder) {
  if (fs::is_symlink(folder)) return Invalid(folder.native(), " is a symbolic link.");
  std::vector<std::string> names;
  int64_t name_bytes = 0;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    const fs::file_status status = entry.symlink_status();
    if (fs::is_directory(status)) {
      RETURN_IF_ERROR(SyncFolder(entry.path()));
      continue;
    }
    const std::string& path = entry.path().native();
    const std::string& name = names.emplace_back(entry.path().lexically_relative(folder));
    name_bytes += std::ssize(name);
    if (!fs::is_regular_file(status)) return Invalid(path, " is a link or a special file.");
    if (AsUtf8(name) != name) return Invalid(path, " has a name that is not UTF-8.");
    if (name == kManifestName || name == absl::StrCat(kManifestName, ".draft")) {
      return Invalid(path, " has a name that Ballast needs.");
    }
    if (std::ssize(names) > kMostCheckpointFiles || name_bytes > kMaxCheckpointNameBytes) {
      return Invalid(folder.native(), " is past the limit of ", kMostCheckpointFiles, " files, or ",
                     FormatBytes(kMaxCheckpointNameBytes), " of names.");
    }
  }
  if (names.empty()) return Invalid(folder.native(), " holds no file.");
  std::ranges::sort(names);
  return names;
}

}  // namespace

absl::Status SealScriptCheckpoint(const Path& folder, v1::Manifest& manifest) {
  std::vector<std::string> names;
  try {
    ASSIGN_OR_RETURN(names, ListFiles(folder));
  } catch (const fs::filesystem_error& error) {
    return absl::ErrnoToStatus(error.code().value(), folder.native());
  }
  for (const std::string& name : names) {
    ASSIGN_OR_RETURN(File file, File::Open(folder / name, O_RDONLY));
    RETURN_IF_ERROR(file.Sync());
    ASSIGN_OR_RETURN(*manifest.add_files(), RecordFile(folder, name));
  }
  RETURN_IF_ERROR(SyncFolder(folder.parent_path()));
  return PublishFile(folder / kManifestName, EncodeManifest(manifest));
}

absl::StatusOr<v1::Manifest> VerifyScriptCheckpoint(const Path& folder) {
  ASSIGN_OR_RETURN(v1::Manifest manifest, ReadManifest(folder));
  for (const v1::FileRecord& file : manifest.files()) RETURN_IF_ERROR(VerifyFile(folder, file));
  return manifest;
}

absl::StatusOr<v1::Manifest> OpenScriptSource(const v1::JobSpec& spec) {
  const std::string& folder = spec.checkpoint().resume_from();
  absl::StatusOr<v1::Manifest> source = ReadManifest(folder);
  if (!source.ok()) {
    return Invalid(kSourceField, source.status().message(),
                   " `ballast checkpoints ID` lists a job's checkpoint folders.");
  }
  if (source->script_ranks() > 0) return source;
  return Invalid(kSourceField, folder,
                 " is from Ballast's own trainer. `ballast export` makes a model of it that a "
                 "script can load.");
}

absl::StatusOr<v1::SavedCheckpoint> ImportScriptCheckpoint(const v1::PlanRequest& request) {
  const Path from = request.spec().checkpoint().resume_from();
  ASSIGN_OR_RETURN(v1::Manifest manifest, OpenScriptSource(request.spec()));
  manifest.set_job_id(request.job_id());
  manifest.set_attempt(0);
  manifest.set_parent(from);
  manifest.clear_validation_loss();  // It may be on other data.
  HideSecrets(*manifest.mutable_spec() = request.spec());
  const Path folder = CheckpointFolder(request.folder(), manifest.state().step());
  if (const absl::Status copied = CopyCheckpoint(from, folder, manifest); !copied.ok()) {
    return Invalid(kSourceField, copied.message());
  }
  return DescribeCheckpoint(manifest, folder);
}

}  // namespace ballast
