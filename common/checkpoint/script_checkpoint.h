// A checkpoint whose files a script wrote (docs/script-protocol.md).
#pragma once

#include "common/checkpoint/manifest.h"

namespace ballast {

inline constexpr int kMostCheckpointFiles = 10'000;
inline constexpr int64_t kMaxCheckpointNameBytes = 512 << 10;

// Syncs everything in `folder`, lists it in `manifest` by name, and publishes that there.
absl::Status SealScriptCheckpoint(const Path& folder, v1::Manifest& manifest);

// DATA_LOSS if the manifest or one of its files is missing or has changed.
absl::StatusOr<v1::Manifest> VerifyScriptCheckpoint(const Path& folder);

// The manifest of a command job's checkpoint.resume_from. Errors are INVALID_ARGUMENT.
absl::StatusOr<v1::Manifest> OpenScriptSource(const v1::JobSpec& spec);
// Links or copies that checkpoint in as the job's first.
absl::StatusOr<v1::SavedCheckpoint> ImportScriptCheckpoint(const v1::PlanRequest& request);

}  // namespace ballast
