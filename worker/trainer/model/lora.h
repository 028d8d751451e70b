// LoRA: which layers get adapters, and PEFT's way of writing that down.
#pragma once

#include <string>

#include "worker/trainer/model/model.h"

namespace ballast {

// What PEFT puts before a tensor's name in an adapter's file.
inline constexpr std::string_view kPeftPrefix = "base_model.model.";

// Each freezes `model` and adds the adapters' parameters to it.
absl::Status AddNewAdapters(const v1::LoraSpec& spec, const v1::ModelSource& source, Model& model);
absl::Status AddPeftAdapters(const std::string& adapter_config_json, Model& model);

// The adapter_config.json of a model that has adapters.
std::string PeftConfig(const Model& model, const Lora& lora, const v1::ModelSpec& spec,
                       const v1::ModelSource& source);

}  // namespace ballast
