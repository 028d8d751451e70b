#include "worker/trainer/model/lora.h"

#include <algorithm>
#include <functional>
#include <regex>
#include <set>

#include "absl/strings/strip.h"
#include "common/base/suggest.h"
#include "worker/trainer/model/settings.h"

namespace ballast {
namespace {

using Role = Parameter::Role;
constexpr std::string_view kAllLinear = "all-linear";

std::string LastPart(const std::string& module) { return module.substr(module.rfind('.') + 1); }

// Whether a module gets an adapter. `in_block` tells the blocks' linear layers from the tables.
using Matcher = std::function<bool(const std::string& module, bool in_block)>;

// PEFT's rule for a list of targets.
template <typename Targets>
Matcher AnyOf(const Targets& targets) {
  return [targets](const std::string& module, bool in_block) {
    return std::ranges::any_of(targets, [&](const std::string& target) {
      return (target == kAllLinear && in_block) || module == target ||
             module.ends_with("." + target);
    });
  };
}

// PEFT's rule for modules_to_save: any module around the parameter, by any ending of its name.
bool IsWithin(const std::string& parameter, const std::string& module) {
  return !module.empty() && parameter.find(module + ".") != std::string::npos;
}

// A tied table goes by two names.
bool IsWithin(const Model& model, const Parameter& parameter, const std::string& module) {
  const bool is_head = model.config.tied && parameter.name == model.embedding().name;
  return IsWithin(parameter.name, module) || (is_head && IsWithin(kHeadWeight, module));
}

// The matrices that can have an adapter, with a tied head as one of its own.
std::vector<Parameter> Matrices(const Model& model) {
  std::vector<Parameter> matrices;
  for (const Parameter& parameter : model.parameters) {
    if (parameter.role == Role::kLinear || parameter.role == Role::kEmbedding) {
      matrices.push_back(parameter);
    }
  }
  if (!model.config.tied) return matrices;
  Parameter& head = matrices.emplace_back(model.embedding());
  head.name = kHeadWeight;
  head.unit = model.head_unit();
  return matrices;
}

void Add(const Parameter& base, const char* leaf, Shape shape, Role role, Model& model) {
  // After its base and that one's other adapters; a tied head's come last.
  const auto last = std::ranges::find_if(
      model.parameters.rbegin(), model.parameters.rend(), [&](const Parameter& each) {
        return each.name == base.name ||
               (each.is_adapter() && each.name.starts_with(base.module() + "."));
      });
  model.parameters.insert(
      last == model.parameters.rend() ? model.parameters.end() : last.base(),
      {.name = base.module() + leaf, .shape = std::move(shape), .role = role, .unit = base.unit});
}

// Returns the number of layers that got an adapter.
int Attach(const Lora& lora, const Matcher& is_target, Model& model) {
  model.lora = lora;
  for (Parameter& parameter : model.parameters) {
    parameter.trainable = std::ranges::any_of(lora.modules_to_save, [&](const std::string& each) {
      return IsWithin(model, parameter, each);
    });
    if (!parameter.trainable) parameter.type = model.config.declared_type;
  }
  int attached = 0;
  for (const Parameter& base : Matrices(model)) {
    if (base.trainable || !is_target(base.module(), base.role == Role::kLinear)) continue;
    ++attached;
    if (base.role == Role::kEmbedding && base.name != kHeadWeight) {
      Add(base, kEmbeddingA, {lora.rank, base.shape[0]}, Role::kEmbeddingA, model);
      Add(base, kEmbeddingB, {base.shape[1], lora.rank}, Role::kEmbeddingB, model);
      continue;
    }
    const int64_t in = base.shape[base.transposed ? 0 : 1];
    Add(base, kLoraA, {lora.rank, in}, Role::kLoraA, model);
    Add(base, kLoraB, {base.elements() / in, lora.rank}, Role::kLoraB, model);
  }
  return attached;
}

// For the tables that `wanted` picks, unless they are trained in another way.
void AttachRows(const Matcher& wanted, Model& model) {
  const Parameter embedding = model.embedding();
  const std::vector<Parameter> matrices = Matrices(model);
  const Parameter& head = matrices.back();
  const auto is_free = [&](const Parameter& table, const char* adapter) {
    return !table.trainable && model.Find(table.module() + adapter) == nullptr;
  };
  const Shape shape = {std::ssize(model.lora->tokens), model.config.hidden};
  if (shape[0] == 0) return;
  // A tied head shares the embedding's.
  const bool in_embedding = wanted(embedding.module(), false) && is_free(embedding, kEmbeddingA) &&
                            (!model.config.tied || is_free(head, kLoraA));
  if (in_embedding) Add(embedding, kTokenRows, shape, Role::kTokenRows, model);
  if (wanted(kHead, false) && is_free(head, kLoraA) && !(in_embedding && model.config.tied)) {
    Add(head, kTokenRows, shape, Role::kTokenRows, model);
  }
}

// trainable_token_indices is a list for the embedding, or lists by table.
void AttachPeftRows(const Settings& json, Model& model) {
  constexpr char kKey[] = "trainable_token_indices";
  if (!json.IsOn(kKey)) return;
  const nlohmann::json lists = json.Raw(kKey).is_object()
                                   ? json.Raw(kKey)
                                   : nlohmann::json{{model.UnitName(0), json.Raw(kKey)}};
  const auto is_token = [&](const nlohmann::json& id) {
    return id.is_number_unsigned() && id < model.config.vocabulary;
  };
  std::vector<std::string> tables;
  for (const auto& [table, ids] : lists.items()) {
    if (ids != lists.front() || !ids.is_array() || !std::ranges::all_of(ids, is_token) ||
        std::set(ids.begin(), ids.end()).size() != ids.size()) {
      return json.Refuse(kKey, "each table must have the same list of distinct token ids.");
    }
    tables.push_back(table);
  }
  lists.front().get_to(model.lora->tokens);
  AttachRows(AnyOf(tables), model);
}

// The modules that have such an adapter.
std::set<std::string> ModulesWith(const Model& model, std::string_view leaf) {
  std::set<std::string> modules;
  for (const Parameter& parameter : model.parameters) {
    if (parameter.name.ends_with(leaf)) modules.emplace(absl::StripSuffix(parameter.name, leaf));
  }
  return modules;
}

}  // namespace

absl::Status AddNewAdapters(const v1::LoraSpec& spec, const v1::ModelSource& source, Model& model) {
  const std::vector<Parameter> matrices = Matrices(model);
  const auto suggest = [](const std::string& name, const std::vector<Parameter>& among) {
    std::set<std::string> choices;
    for (const Parameter& each : among) choices.insert(LastPart(each.module()));
    return Suggest(name, {choices.begin(), choices.end()});
  };
  for (const std::string& target : spec.targets()) {
    if (std::ranges::none_of(matrices, [&](const Parameter& each) {
          return AnyOf(std::vector{target})(each.module(), each.role == Role::kLinear);
        })) {
      return Invalid("model.lora.targets: no linear layer or embedding of the model is called \"",
                     target, "\". ", suggest(target, matrices));
    }
  }
  for (const std::string& module : spec.modules_to_save()) {
    if (std::ranges::none_of(model.parameters, [&](const Parameter& each) {
          return IsWithin(model, each, module);
        })) {
      return Invalid("model.lora.modules_to_save: no module of the model is called \"", module,
                     "\". ", suggest(module, model.parameters));
    }
  }
  const Lora lora{.rank = spec.rank(),
                  .alpha = spec.alpha(),
                  .dropout = spec.dropout(),
                  .modules_to_save = {spec.modules_to_save().begin(), spec.modules_to_save().end()},
                  .tokens = {source.trained_tokens().begin(), source.trained_tokens().end()}};
  if (Attach(lora, AnyOf(spec.targets()), model) == 0) {
    return Invalid("model.lora.modules_to_save takes in all of model.lora.targets.");
  }
  AttachRows([](const std::string&, bool) { return true; }, model);
  return absl::OkStatus();
}

absl::Status AddPeftAdapters(const std::string& adapter_config_json, Model& model) {
  ASSIGN_OR_RETURN(const Settings json, Settings::Parse(adapter_config_json));
  if (json.Text("peft_type", "") != "LORA") json.Refuse("peft_type", "only LORA is supported.");
  if (json.Text("bias", "none") != "none") json.Refuse("bias", "only none is supported.");
  for (const char* key : {"use_dora", "use_qalora", "lora_bias", "rank_pattern", "alpha_pattern",
                          "layers_to_transform", "layer_replication", "exclude_modules",
                          "target_parameters", "alora_invocation_tokens", "arrow_config"}) {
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
                  .rank_stabilized = json.Flag("use_rslora", false),
                  .modules_to_save = json.IsOn("modules_to_save") ? json.Texts("modules_to_save")
                                                                  : std::vector<std::string>()};
  const auto saves = [&](const std::string& weight) {
    return std::ranges::any_of(lora.modules_to_save,
                               [&](const std::string& each) { return IsWithin(weight, each); });
  };
  if (model.config.tied && saves(model.embedding().name) != saves(kHeadWeight) &&
      !json.Flag("ensure_weight_tying", false)) {
    json.Refuse("modules_to_save", "it would part the embedding from the head that is tied to it.");
  }

  constexpr char kKey[] = "target_modules";
  int attached = 0;
  if (!json.Raw(kKey).is_string()) {
    attached = Attach(lora, AnyOf(json.Texts(kKey)), model);
  } else if (json.Text(kKey, "") == kAllLinear) {
    attached = Attach(lora, AnyOf(std::vector{std::string(kAllLinear)}), model);
  } else {
    try {
      const std::regex pattern(json.Text(kKey, ""));
      attached = Attach(
          lora, [&](const std::string& module, bool) { return std::regex_match(module, pattern); },
          model);
    } catch (const std::regex_error&) {
      json.Refuse(kKey, "that regular expression is not supported. List the layers instead.");
    }
  }
  if (attached == 0) json.Refuse(kKey, "it names no linear layer or embedding of the model.");
  if (attached > 0) AttachPeftRows(json, model);
  return json.status();
}

std::string PeftConfig(const Model& model, const Lora& lora, const v1::ModelSpec& spec,
                       const v1::ModelSource& source) {
  std::set<std::string> adapted = ModulesWith(model, kLoraA);
  adapted.merge(ModulesWith(model, kEmbeddingA));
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
  const bool transposed = std::ranges::any_of(model.parameters, &Parameter::transposed);
  nlohmann::json config = {{"peft_type", "LORA"},
                           {"task_type", "CAUSAL_LM"},
                           {"base_model_name_or_path", spec.path()},
                           {"r", lora.rank},
                           {"lora_alpha", lora.alpha},
                           {"lora_dropout", lora.dropout},
                           {"use_rslora", lora.rank_stabilized},
                           {"target_modules", targets},
                           {"fan_in_fan_out", transposed},
                           {"bias", "none"},
                           {"inference_mode", true}};
  std::set<std::string> saved(lora.modules_to_save.begin(), lora.modules_to_save.end());
  if (model.config.tied && model.embedding().trainable)
    saved.insert({LastPart(model.UnitName(0)), kHead});
  if (!saved.empty()) config["modules_to_save"] = saved;
  for (const std::string& table : ModulesWith(model, kTokenRows)) {
    config["trainable_token_indices"][LastPart(table)] = lora.tokens;
  }
  if (!source.revision().empty()) config["revision"] = source.revision();
  return config.dump(2) + "\n";
}

}  // namespace ballast
