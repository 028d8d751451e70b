// A checkpoint folder, read without LibTorch (docs/checkpoint-format.md).
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/checkpoint/manifest.h"
#include "worker/trainer/format/safetensors.h"

namespace ballast {

inline constexpr std::string_view kWeightsKind = "weights";

// A state tensor's name in the shards.
inline std::string StateName(std::string_view kind, std::string_view parameter) {
  return absl::StrCat(kind, "/", parameter);
}

// Reads any range of a saved tensor, whatever the rank count that saved it: a
// tensor is its pieces in the shards, end to end. Damage is DATA_LOSS.
class CheckpointReader {
 public:
  static absl::StatusOr<CheckpointReader> Open(const Path& folder);

  const v1::Manifest& manifest() const { return manifest_; }
  // Checks the shards against their checksums. `parts` callers can share the work.
  absl::Status Verify(int part, int parts) const;
  absl::Status Read(const std::string& name, DType type, int64_t begin, int64_t count,
                    void* out) const;

 private:
  Path folder_;
  v1::Manifest manifest_;
  std::vector<SafetensorsReader> shards_;
};

}  // namespace ballast
