#include "worker/trainer/model/families/llama.h"

namespace ballast {
namespace {

void Describe(const Settings& json, Model& model) {
  DescribeLlama(json, {.key_value_heads = 32, .max_positions = 32768},
                WithQwenWindow(json, {.qkv_bias = true}), model);
}

}  // namespace

Family Qwen2() { return {.model_type = "qwen2", .describe = Describe}; }

}  // namespace ballast
