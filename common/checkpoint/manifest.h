// A checkpoint's manifest.json (docs/checkpoint-format.md).
#pragma once

#include <string>

#include "ballast/v1/manifest.pb.h"
#include "ballast/v1/rank.pb.h"
#include "common/base/files.h"
#include "common/storage/folder_store.h"

namespace ballast {

inline constexpr int kCheckpointFormatVersion = 1;
inline constexpr char kManifestName[] = "manifest.json";

// Sets the version and the checksum.
std::string EncodeManifest(v1::Manifest manifest);
// DATA_LOSS if any byte has changed; INVALID_ARGUMENT if a later release wrote it.
absl::StatusOr<v1::Manifest> DecodeManifest(std::string text);
// A folder without one is DATA_LOSS too.
absl::StatusOr<v1::Manifest> ReadManifest(const Path& folder, ObjectStore& store = LocalStore());

// The manifest for a checkpoint of `snapshot`, less its files.
v1::Manifest DraftManifest(const v1::Assignment& assignment, const v1::Snapshot& snapshot);
// The saved state, less the values that would undo a change made on resuming.
v1::TrainState StateToResume(const v1::Manifest& saved, const v1::JobSpec& spec,
                             const v1::Plan& plan);

// Links or copies the shards that `manifest` lists, verifies them, and publishes it in `to`.
absl::Status CopyCheckpoint(const Path& from, const Path& to, const v1::Manifest& manifest);

absl::Status RemoveCheckpoint(ObjectStore& store, const Path& folder);

// What the server is told of the checkpoint in `folder`.
v1::SavedCheckpoint DescribeCheckpoint(const v1::Manifest& manifest, const Path& folder);

}  // namespace ballast
