#include "worker/trainer/model/lora.h"

#include <algorithm>
#include <functional>
#include <regex>
#include <set>

#include "common/suggest.h"
#include "worker/trainer/model/settings.h"

namespace ballast {
namespace {

using Role = Parameter::Role;
constexpr std::string_view kAllLinear = "all-linear";

std::string LastPart(const std::string& module) { return module.substr(module.rfind('.') + 1); }

// PEFT's rule for a list of targets.
bool Names(const std::string& target, const std::string& module) {
  return target == kAllLinear || module == target || module.ends_with("." + target);
}

// Returns the number of layers that got an adapter.
int Attach(const Lora& lora, const std::function<bool(const std::string&)>& is_target,
           Model& model) {
  int attached = 0;
  std::vector<Parameter> parameters;
  for (Parameter base : model.parameters) {
    base.trainable = false;
    base.type = model.config.declared_type;
    parameters.push_back(base);
    if (base.role != Role::kLinear || !is_target(base.module())) continue;
    const int64_t in = base.shape[model.config.gpt2 ? 0 : 1];
    const int64_t out = base.elements() / in;
    parameters.push_back({.name = base.module() + ".lora_A.weight",
                          .shape = {lora.rank, in},
                          .role = Role::kLoraA,
                          .unit = base.unit});
    parameters.push_back({.name = base.module() + ".lora_B.weight",
                          .shape = {out, lora.rank},
                          .role = Role::kLoraB,
                          .unit = base.unit});
    ++attached;
  }
  model.parameters = std::move(parameters);
  model.lora = lora;
  return attached;
}

template <typename Targets>
std::function<bool(const std::string&)> AnyOf(const Targets& targets) {
  return [targets](const std::string& module) {
    return std::ranges::any_of(targets,
                               [&](const std::string& target) { return Names(target, module); });
  };
}

}  // namespace

absl::Status AddNewAdapters(const v1::LoraSpec& spec, Model& model) {
  for (const std::string& target : spec.targets()) {
    bool found = false;
    std::set<std::string> choices;
    for (const Parameter& parameter : model.parameters) {
      if (parameter.role != Role::kLinear) continue;
      found = found || Names(target, parameter.module());
      choices.insert(LastPart(parameter.module()));
    }
    if (!found) {
      return Invalid("model.lora.targets: no linear layer in the model's blocks is called \"",
                     target, "\". ", Suggest(target, {choices.begin(), choices.end()}));
    }
  }
  Attach({.rank = spec.rank(), .alpha = spec.alpha(), .dropout = spec.dropout()},
         AnyOf(spec.targets()), model);
  return absl::OkStatus();
}

absl::Status AddPeftAdapters(const std::string& adapter_config_json, Model& model) {
  ASSIGN_OR_RETURN(const Settings json, Settings::Parse(adapter_config_json));
  if (json.Text("peft_type", "") != "LORA") json.Refuse("peft_type", "only LORA is supported.");
  if (json.Text("bias", "none") != "none") json.Refuse("bias", "only none is supported.");
  for (const char* key :
       {"use_dora", "use_qalora", "lora_bias", "modules_to_save", "rank_pattern", "alpha_pattern",
        "layers_to_transform", "layer_replication", "exclude_modules", "target_parameters",
        "trainable_token_indices", "alora_invocation_tokens", "arrow_config"}) {
    if (json.IsOn(key)) json.Refuse(key, "that is not supported.");
  }
  // These rewrite the base weights when PEFT loads the adapter.
  if (const nlohmann::json& init = json.Raw("init_lora_weights");
      init.is_string() && init != "gaussian" && init != "eva" && init != "orthogonal") {
    json.Refuse("init_lora_weights", "convert the adapter to plain LoRA with PEFT first.");
  }
  const Lora lora{.rank = json.Integer("r", 1, 65536, 8),
                  .alpha = json.Positive("lora_alpha", 8),
                  .dropout = json.Share("lora_dropout", 0),
                  .rank_stabilized = json.Flag("use_rslora", false)};

  constexpr char kKey[] = "target_modules";
  int attached = 0;
  if (!json.Raw(kKey).is_string()) {
    attached = Attach(lora, AnyOf(json.Texts(kKey)), model);
  } else {
    const std::string text = json.Text(kKey, "");
    try {
      const std::regex pattern(text == kAllLinear ? ".*" : text);
      attached = Attach(
          lora, [&](const std::string& module) { return std::regex_match(module, pattern); },
          model);
    } catch (const std::regex_error&) {
      json.Refuse(kKey, "that regular expression is not supported. List the layers instead.");
    }
  }
  if (attached == 0) json.Refuse(kKey, "it names no linear layer in the model's blocks.");
  return json.status();
}

std::string PeftConfig(const Model& model, const Lora& lora, const v1::ModelSpec& spec,
                       const v1::ModelSource& source) {
  std::set<std::string> adapted;
  for (const Parameter& parameter : model.parameters) {
    if (parameter.role != Role::kLoraA) continue;
    adapted.insert(parameter.name.substr(0, parameter.name.rfind(".lora_A")));
  }
  // A short name such as q_proj stands for its layers only if all of them are adapted.
  std::set<std::string> partly_adapted;
  for (const Parameter& parameter : model.parameters) {
    if (parameter.role == Role::kLinear && !adapted.contains(parameter.module())) {
      partly_adapted.insert(LastPart(parameter.module()));
    }
  }
  std::set<std::string> targets;
  for (const std::string& module : adapted) {
    targets.insert(partly_adapted.contains(LastPart(module)) ? module : LastPart(module));
  }
  nlohmann::json config = {{"peft_type", "LORA"},
                           {"task_type", "CAUSAL_LM"},
                           {"base_model_name_or_path", spec.path()},
                           {"r", lora.rank},
                           {"lora_alpha", lora.alpha},
                           {"lora_dropout", lora.dropout},
                           {"use_rslora", lora.rank_stabilized},
                           {"target_modules", targets},
                           {"fan_in_fan_out", model.config.gpt2},
                           {"bias", "none"},
                           {"inference_mode", true}};
  if (!source.revision().empty()) config["revision"] = source.revision();
  return config.dump(2) + "\n";
}

}  // namespace ballast
