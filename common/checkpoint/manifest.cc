#include "common/checkpoint/manifest.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "absl/time/clock.h"
#include "common/base/proto_json.h"
#include "common/base/units.h"
#include "common/job/abilities.h"
#include "common/job/command_job.h"
#include "common/job/spec.h"
#include "common/storage/checksum.h"
#include "common/storage/job_folder.h"

namespace ballast {
namespace {

constexpr int64_t kMaxManifestBytes = 32 << 20;
constexpr std::string_view kBlankChecksum = "xxh3:0000000000000000";
// The manifest's own checksum comes before any other in the file.
constexpr std::string_view kChecksumStart = "xxh3:";

}  // namespace

std::string EncodeManifest(v1::Manifest manifest) {
  manifest.set_format_version(kCheckpointFormatVersion);
  manifest.set_checksum(kBlankChecksum);
  std::string text = ToIndentedJson(manifest);
  return text.replace(text.find(kChecksumStart), kBlankChecksum.size(), Checksum(text));
}

absl::StatusOr<v1::Manifest> DecodeManifest(std::string text) {
  const size_t at = text.find(kChecksumStart);
  if (at == std::string::npos) return absl::DataLossError("it has no checksum.");
  const std::string stated = text.substr(at, kBlankChecksum.size());
  text.replace(at, kBlankChecksum.size(), kBlankChecksum);
  if (Checksum(text) != stated) return absl::DataLossError("it does not match its checksum.");

  v1::Manifest manifest;
  const absl::Status parsed = FromJson(text, manifest);
  if (manifest.format_version() > kCheckpointFormatVersion) {
    return Invalid("it has checkpoint format ", manifest.format_version(),
                   ", and this release reads up to ", kCheckpointFormatVersion, ". Upgrade.");
  }
  // Only a script's files may lie in folders.
  const auto lies_inside = [&](const v1::FileRecord& file) {
    const Path path = file.path();
    return !path.empty() && path.is_relative() && std::ranges::count(path, Path("..")) == 0 &&
           (manifest.script_ranks() > 0 || !path.has_parent_path());
  };
  if (!parsed.ok() || manifest.format_version() < 1 || manifest.files().empty() ||
      !std::ranges::all_of(manifest.files(), lies_inside) || manifest.state().step() < 0 ||
      manifest.state().rows_seen() < 0) {
    return absl::DataLossError("it is not a checkpoint's manifest.");
  }
  manifest.set_checksum(stated);
  return manifest;
}

absl::StatusOr<v1::Manifest> ReadManifest(const Path& folder, ObjectStore& store) {
  const Path path = folder / kManifestName;
  const absl::StatusOr<std::string> text = store.Read(path, kMaxManifestBytes);
  if (absl::IsNotFound(text.status())) return store.Missing(path);
  RETURN_IF_ERROR(text.status());
  absl::StatusOr<v1::Manifest> manifest = DecodeManifest(*text);
  RETURN_IF_ERROR(Within(path.native(), manifest.status()));
  return manifest;
}

v1::Manifest DraftManifest(const v1::Assignment& assignment, const v1::Snapshot& snapshot) {
  v1::Manifest draft;
  draft.set_job_id(assignment.job_id());
  draft.set_attempt(snapshot.attempt());
  *draft.mutable_create_time() = ToProto(absl::Now());
  draft.set_parent(assignment.checkpoint());
  *draft.mutable_state() = snapshot.state();
  *draft.mutable_spec() = assignment.spec();
  HideSecrets(*draft.mutable_spec());  // Checkpoints get passed around.
  if (AbilitiesOf(assignment.spec()).runs_user_code) {
    draft.set_script_ranks(assignment.spec().resources().ranks());
  } else {
    *draft.mutable_plan() = assignment.plan();
  }
  if (snapshot.has_validation_loss()) draft.set_validation_loss(snapshot.validation_loss());
  return draft;
}

v1::TrainState StateToResume(const v1::Manifest& saved, const v1::JobSpec& spec,
                             const v1::Plan& plan) {
  v1::TrainState state = saved.state();
  if (saved.spec().training().precision() != spec.training().precision() ||
      saved.spec().loss_scale().initial() != spec.loss_scale().initial()) {
    state.clear_scaler();
  }
  if (!HaveSameValidation(saved.plan(), plan)) {
    state.clear_best_losses();
    state.clear_loss_to_beat();
    state.clear_evaluations_without_gain();
  }
  return state;
}

absl::Status CopyCheckpoint(const Path& from, const Path& to, const v1::Manifest& manifest) {
  RETURN_IF_ERROR(MakeFolders(to));
  for (const v1::FileRecord& file : manifest.files()) {
    const Path source = from / file.path();
    if (!Exists(source)) return Missing(source);
    RETURN_IF_ERROR(LinkOrCopy(source, to / file.path()));
    // Where the original is damaged, that is the file to name.
    if (absl::Status whole = VerifyFile(to, file); !whole.ok()) {
      RETURN_IF_ERROR(VerifyFile(from, file));
      return whole;
    }
  }
  return PublishFile(to / kManifestName, EncodeManifest(manifest));
}

absl::Status RemoveCheckpoint(ObjectStore& store, const Path& folder) {
  // First, so that what is left of an interrupted removal is no checkpoint.
  RETURN_IF_ERROR(store.Delete(folder / kManifestName));
  return store.Delete(folder);
}

v1::SavedCheckpoint DescribeCheckpoint(const v1::Manifest& manifest, const Path& folder) {
  v1::SavedCheckpoint saved;
  *saved.mutable_state() = manifest.state();
  v1::Checkpoint& checkpoint = *saved.mutable_checkpoint();
  checkpoint.set_step(manifest.state().step());
  checkpoint.set_attempt(manifest.attempt());
  checkpoint.set_format_version(kCheckpointFormatVersion);
  checkpoint.set_path(folder);
  checkpoint.set_rank_count(manifest.script_ranks() > 0 ? manifest.script_ranks()
                                                        : manifest.files_size());
  *checkpoint.mutable_scaler() = manifest.state().scaler();
  *checkpoint.mutable_files() = manifest.files();
  *checkpoint.mutable_create_time() = manifest.create_time();
  if (manifest.has_validation_loss()) checkpoint.set_validation_loss(manifest.validation_loss());
  return saved;
}

}  // namespace ballast
