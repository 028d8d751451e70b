#include "worker/trainer/model/families/registry.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "worker/trainer/model/families/decoder.h"
#include "worker/trainer/model/lora.h"

namespace ballast {
namespace {

void RefuseWhatChangesTheMaths(const Settings& json, const Family& family) {
  if (json.IsOn("quantization_config")) {
    json.Refuse("quantization_config", "quantised weights cannot be trained. Use the original.");
  }
  for (const char* key : {"add_cross_attention", "is_encoder_decoder", "pruned_heads",
                          "per_layer_config", "rope_interleaved"}) {
    if (json.IsOn(key)) json.Refuse(key, "that is not supported.");
  }
  if (!json.Flag("is_causal", true)) json.Refuse("is_causal", "only causal models are supported.");
  const bool upstreamed =
      !family.upstreamed_class.empty() &&
      json.Child("auto_map").Text("AutoModelForCausalLM", "").ends_with(family.upstreamed_class);
  if (json.IsOn("auto_map") && !upstreamed) {
    json.Refuse("auto_map",
                "a model's own code is never run. Remove the key if the model is a standard one.");
  }
  for (const std::string& name : json.Texts("architectures")) {
    if (!name.ends_with("ForCausalLM") && !name.ends_with("LMHeadModel")) {
      json.Refuse("architectures", "only causal language models can be trained.");
    }
  }
}

absl::StatusOr<Model> DescribeBaseModel(const std::string& config_json) {
#define BALLAST_LIST_FAMILY(name) name(),
  const std::vector<Family> families = {BALLAST_FOR_EACH_FAMILY(BALLAST_LIST_FAMILY)};
  ASSIGN_OR_RETURN(const Settings json, Settings::Parse(config_json));
  const auto family = std::ranges::find(families, json.Text("model_type", ""), &Family::model_type);
  if (family == families.end()) {
    const std::string known = absl::StrJoin(
        families, ", ", [](std::string* out, const Family& each) { *out += each.model_type; });
    json.Refuse("model_type", absl::StrCat("the supported ones are ", known, "."));
    return json.status();
  }
  RefuseWhatChangesTheMaths(json, *family);

  Model model;
  model.config.vocabulary = json.Integer("vocab_size", 1, kMaxTokens);
  model.config.init_deviation = json.Positive("initializer_range", 0.02);
  const std::string stored = json.Text("dtype", json.Text("torch_dtype", ""));
  if (stored == "float16") model.config.declared_type = DType::kF16;
  if (stored == "bfloat16") model.config.declared_type = DType::kBF16;
  family->describe(json, model);
  RETURN_IF_ERROR(json.status());
  return model;
}

}  // namespace

absl::StatusOr<Model> DescribeModel(const v1::ModelSpec& spec, const v1::ModelSource& source) {
  absl::StatusOr<Model> base = DescribeBaseModel(source.config_json());
  RETURN_IF_ERROR(Within(source.folder() + "/config.json", base.status()));
  Model model = *std::move(base);
  if (spec.has_lora()) RETURN_IF_ERROR(AddNewAdapters(spec.lora(), source, model));
  if (spec.has_adapter()) {
    RETURN_IF_ERROR(Within(source.adapter_folder() + "/adapter_config.json",
                           AddPeftAdapters(source.adapter_config_json(), model)));
  }
  return model;
}

}  // namespace ballast
