// Llama's block, for the families that change only its options.
#pragma once

#include "worker/trainer/model/families/decoder.h"

namespace ballast {

struct LlamaOptions {
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  // The sliding window, or 0, and the first layer that has it unless layer_types says.
  int64_t window = 0;
  int64_t first_windowed_layer = 0;
};

void DescribeLlama(const Settings& json, const DecoderDefaults& defaults,
                   const LlamaOptions& options, Model& model);

// Sets the window as Qwen's configs spell it.
LlamaOptions WithQwenWindow(const Settings& json, LlamaOptions options);

}  // namespace ballast
