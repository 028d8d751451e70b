#pragma once

#include <string>

#include "common/base/files.h"

namespace ballast {

struct ExportRequest {
  Path checkpoint;
  // Must be missing or empty. It appears whole or not at all.
  Path folder;
  // fp32, bf16 or fp16.
  std::string precision;
  // For LoRA: the whole model, and not the adapter.
  bool merge = false;
};

// Writes a folder that transformers or PEFT loads, holding one tensor at a time.
absl::Status Export(const ExportRequest& request);

}  // namespace ballast
