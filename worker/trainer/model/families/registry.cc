#include "worker/trainer/model/families/registry.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "worker/trainer/model/bitsandbytes.h"
#include "worker/trainer/model/families/decoder.h"
#include "worker/trainer/model/lora.h"

namespace ballast {
namespace {

void RefuseWhatChangesTheMaths(const Settings& json, const Family& family) {
  for (const char* key : {"add_cross_attention", "is_encoder_decoder", "pruned_heads",
                          "per_layer_config", "rope_interleaved"}) {
    if (json.IsOn(key)) json.Refuse(key, "that is not supported.");
  }
  if (!json.Flag("is_causal", true)) json.Refuse("is_causal", "only causal models are supported.");
  const bool upstreamed =
      !family.upstreamed_class.empty() &&
      json.Child("auto_map").Text("AutoModelForCausalLM", "").ends_with(family.upstreamed_class);
  if (json.IsOn("auto_map") && !upstreamed) {
    json.Refuse(
        "auto_map",
        "the model has code of its own. Set model.trust_remote_code to run it, or remove the key.");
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
    json.Refuse("model_type", absl::StrCat("the native ones are ", known, "."));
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

Model DescribeModule(const v1::ModuleDescription& module) {
  using Role = Parameter::Role;
  constexpr std::array kRoles = {Role::kOther, Role::kLinear, Role::kEmbedding, Role::kNorm};
  Model model;
  model.config = {.vocabulary = module.vocabulary(),
                  .hidden = module.hidden(),
                  .max_positions = module.max_positions(),
                  .learns_positions = module.limits_positions(),
                  .tied = module.tied(),
                  .declared_type = DTypeOfPrecision(module.parameters(0).stored_type())};
  for (const std::string& name : module.units()) model.graph.push_back({.name = name, .nodes = {}});
  for (const v1::ModuleDescription::Parameter& each : module.parameters()) {
    model.parameters.push_back({.name = each.name(),
                                .shape = {each.shape().begin(), each.shape().end()},
                                .role = kRoles.at(each.kind()),
                                .unit = each.unit(),
                                .transposed = each.transposed(),
                                .shared = each.shared()});
  }
  model.module = module;
  return model;
}

}  // namespace

absl::Status CheckIsNative(const v1::ModelSpec& spec, const v1::ModelSource& source) {
  RETURN_IF_ERROR(
      Within(source.folder() + "/config.json", DescribeBaseModel(source.config_json()).status()));
  const Settings adapter = Settings::Parse(source.adapter_config_json()).value_or(Settings());
  if (spec.trust_remote_code())
    return Invalid("model.trust_remote_code is set; native families run no such code.");
  if (spec.lora().use_dora() || adapter.IsOn("use_dora"))
    return Invalid("use_dora is set; native families have no DoRA.");
  if (!spec.lora().target_parameters().empty() || adapter.IsOn("target_parameters")) {
    return Invalid("target_parameters is set; native families adapt only layers.");
  }
  return absl::OkStatus();
}

absl::StatusOr<Model> DescribeModel(const v1::ModelSpec& spec, const v1::ModelSource& source) {
  if (!source.has_module()) RETURN_IF_ERROR(CheckIsNative(spec, source));
  Model model = source.has_module() ? DescribeModule(source.module())
                                    : *DescribeBaseModel(source.config_json());
  if (spec.has_lora()) RETURN_IF_ERROR(AddNewAdapters(spec.lora(), source, model));
  if (spec.has_adapter()) {
    RETURN_IF_ERROR(Within(source.adapter_folder() + "/adapter_config.json",
                           AddPeftAdapters(source.adapter_config_json(), model)));
  }
  RETURN_IF_ERROR(ChooseQuantized(spec, source, model));
  return model;
}

}  // namespace ballast
