#include "common/manifest.h"

#include <algorithm>

#include "common/checksum.h"
#include "common/proto_json.h"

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
  const auto is_plain_name = [](const v1::FileRecord& file) {
    return !file.path().empty() && file.path().find('/') == std::string::npos;
  };
  if (!parsed.ok() || manifest.format_version() < 1 || manifest.files().empty() ||
      !std::ranges::all_of(manifest.files(), is_plain_name) || manifest.state().step() < 0 ||
      manifest.state().rows_seen() < 0) {
    return absl::DataLossError("it is not a checkpoint's manifest.");
  }
  manifest.set_checksum(stated);
  return manifest;
}

absl::StatusOr<v1::Manifest> ReadManifest(const Path& folder) {
  const Path path = folder / kManifestName;
  const absl::StatusOr<std::string> text = ReadFile(path, kMaxManifestBytes);
  if (absl::IsNotFound(text.status())) return absl::DataLossError(path.native() + " is missing.");
  RETURN_IF_ERROR(text.status());
  absl::StatusOr<v1::Manifest> manifest = DecodeManifest(*text);
  RETURN_IF_ERROR(Within(path.native(), manifest.status()));
  return manifest;
}

v1::RankReport::Saved DescribeCheckpoint(const v1::Manifest& manifest, const Path& folder) {
  v1::RankReport::Saved saved;
  *saved.mutable_state() = manifest.state();
  v1::Checkpoint& checkpoint = *saved.mutable_checkpoint();
  checkpoint.set_step(manifest.state().step());
  checkpoint.set_attempt(manifest.attempt());
  checkpoint.set_format_version(kCheckpointFormatVersion);
  checkpoint.set_path(folder);
  checkpoint.set_rank_count(manifest.files_size());
  *checkpoint.mutable_scaler() = manifest.state().scaler();
  *checkpoint.mutable_files() = manifest.files();
  *checkpoint.mutable_create_time() = manifest.create_time();
  if (manifest.has_validation_loss()) checkpoint.set_validation_loss(manifest.validation_loss());
  return saved;
}

}  // namespace ballast
