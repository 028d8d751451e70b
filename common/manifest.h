// A checkpoint's manifest.json (docs/checkpoint-format.md).
#pragma once

#include <string>

#include "ballast/v1/manifest.pb.h"
#include "ballast/v1/rank.pb.h"
#include "common/files.h"

namespace ballast {

inline constexpr int kCheckpointFormatVersion = 1;
inline constexpr char kManifestName[] = "manifest.json";

// Sets the version and the checksum.
std::string EncodeManifest(v1::Manifest manifest);
// DATA_LOSS if any byte has changed; INVALID_ARGUMENT if a later release wrote it.
absl::StatusOr<v1::Manifest> DecodeManifest(std::string text);
// A missing one is DATA_LOSS too.
absl::StatusOr<v1::Manifest> ReadManifest(const Path& folder);

// What the server is told of the checkpoint in `folder`.
v1::RankReport::Saved DescribeCheckpoint(const v1::Manifest& manifest, const Path& folder);

}  // namespace ballast
