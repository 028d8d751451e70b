#include "worker/trainer/model/families/llama.h"

namespace ballast {
namespace {

void Describe(const Settings& json, Model& model) {
  const bool bias = json.Flag("attention_bias", false);
  DescribeLlama(json, {.key_value_heads = 32, .head_size = 128, .max_positions = 32768},
                WithQwenWindow(json, {.qkv_bias = bias, .output_bias = bias, .qk_norm = true}),
                model);
}

}  // namespace

Family Qwen3() { return {.model_type = "qwen3", .describe = Describe}; }

}  // namespace ballast
