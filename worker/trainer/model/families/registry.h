// The model families. docs/adding-a-model.md says how to add one.
#pragma once

#include <string_view>

#include "worker/trainer/model/builder.h"
#include "worker/trainer/model/settings.h"

namespace ballast {

struct Family {
  // As in config.json.
  std::string_view model_type;
  // Fills in the rest of `model.config`, and adds the units. Errors go to `json`'s status.
  void (*describe)(const Settings& json, Model& model);
  // The class that its makers' checkpoints name in auto_map, from before transformers took it in.
  std::string_view upstreamed_class = {};
};

// clang-format off
#define BALLAST_FOR_EACH_FAMILY(F) \
  F(Gemma3) \
  F(Gpt2) \
  F(Llama) \
  F(Mistral) \
  F(Olmo2) \
  F(Phi3) \
  F(Qwen2) \
  F(Qwen3)
// clang-format on

#define BALLAST_DECLARE_FAMILY(name) Family name();
BALLAST_FOR_EACH_FAMILY(BALLAST_DECLARE_FAMILY)

// OK if a family covers every setting of the model and of its adapters.
absl::Status CheckIsNative(const v1::ModelSpec& spec, const v1::ModelSource& source);

// From the configs and the module in `source` alone; it opens no file. Refuses, by key, anything
// that would make transformers compute something else.
absl::StatusOr<Model> DescribeModel(const v1::ModelSpec& spec, const v1::ModelSource& source);

}  // namespace ballast
