#include "worker/trainer/model/families/llama.h"

namespace ballast {
namespace {

void Describe(const Settings& json, Model& model) {
  DescribeLlama(json, {.key_value_heads = 8, .max_positions = 131072},
                {.window = ReadWindow(json, 4096)}, model);
}

}  // namespace

Family Mistral() { return {.model_type = "mistral", .describe = Describe}; }

}  // namespace ballast
