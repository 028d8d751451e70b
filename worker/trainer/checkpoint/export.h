#pragma once

#include <string>

#include "common/base/files.h"
#include "worker/trainer/model/network.h"

namespace ballast {

struct ExportRequest {
  Path checkpoint;
  // Must be missing or empty. It appears whole or not at all.
  Path folder;
  // fp32, bf16 or fp16; or auto, which is fp32 unless a merge comes through in its base's type.
  std::string precision;
  // For LoRA: the whole model, and not the adapter.
  bool merge = false;
  // What the adapter is merged into: quantized, original, or if empty what it was trained on.
  std::string base;
};

// Writes a folder that transformers or PEFT loads, holding one tensor, or one of its files, at a
// time. UNIMPLEMENTED if it needs `open_module`, and that is empty.
absl::Status Export(const ExportRequest& request, const OpenTransformers& open_module);
// For the words "export CHECKPOINT FOLDER auto|fp32|bf16|fp16 plain|merged|quantized|original", of
// which the last two merge into that base. Returns the exit status.
int RunExport(const std::vector<std::string>& words, const OpenTransformers& open_module);

}  // namespace ballast
