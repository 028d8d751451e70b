#include "worker/trainer/model/lora.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <ranges>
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
  return IsWithin(parameter.name, module) || (is_head && IsWithin(model.head_weight(), module));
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
  head.name = model.head_weight();
  head.unit = model.head_unit();
  return matrices;
}

// PEFT's rule for rank_pattern and alpha_pattern.
template <typename Number>
Number Lookup(const std::vector<std::pair<std::string, Number>>& patterns, const std::string& name,
              Number fallback) {
  for (const auto& [pattern, value] : patterns) {
    if (std::regex_match(name, std::regex(absl::StrCat(R"((.*\.)?()", pattern, ")")))) return value;
  }
  return fallback;
}

// PEFT's rule for layers_to_transform: the last number among the parts of the name.
bool IsInLayers(const std::string& module, const std::vector<int>& layers) {
  static const std::regex kIndex(R"(.*\.[^.]*\.(\d{1,9})\..*)");
  std::smatch found;
  return layers.empty() || (std::regex_match(module, found, kIndex) &&
                            std::ranges::count(layers, std::stoi(found[1])) > 0);
}

Matcher Narrowed(const Matcher& targets, const Matcher& excluded, const std::vector<int>& layers) {
  return [=](const std::string& module, bool in_block) {
    return targets(module, in_block) && !excluded(module, false) && IsInLayers(module, layers);
  };
}

void Add(const Parameter& base, std::string name, Shape shape, Role role, double scale,
         Model& model) {
  // After its base and that one's other adapters; a tied head's come last.
  const auto last = std::ranges::find_if(
      model.parameters.rbegin(), model.parameters.rend(),
      [&](const Parameter& each) { return each.name == base.name || each.adapts == base.name; });
  model.parameters.insert(
      last == model.parameters.rend() ? model.parameters.end() : last.base(),
      {.name = std::move(name),
       .shape = std::move(shape),
       .role = role,
       .unit = base.unit,
       // Autograd needs them for the embedding's backward pass, when its table is gone.
       .shared = base.shared || (model.module && base.unit == 0),
       .adapts = base.name,
       .scale = scale});
}

// `target` is the name that patterns are held to, and `prefix` begins the adapters' names.
absl::Status AddPair(const Lora& lora, const Parameter& base, const std::string& target,
                     const std::string& prefix, Model& model) {
  const int64_t rank = Lookup(lora.ranks, target, lora.rank);
  const double scale = Lookup(lora.alphas, target, lora.alpha) /
                       (lora.rank_stabilized ? std::sqrt(rank) : static_cast<double>(rank));
  const auto add = [&](const char* leaf, Shape shape, Role role) {
    Add(base, prefix + leaf, std::move(shape), role, scale, model);
  };
  const bool is_layer = target != base.name;
  const bool is_table = base.role == Role::kEmbedding && base.name != model.head_weight();
  if (lora.dora && (is_table || !is_layer))
    return Invalid("use_dora takes only linear layers, and ", target, " is none.");
  if (!is_layer && lora.dropout > 0)
    return Invalid("LoRA's dropout must be 0 with target_parameters, as in PEFT.");
  if (is_table) {
    add(kEmbeddingA, {rank, base.shape[0]}, Role::kEmbeddingA);
    add(kEmbeddingB, {base.shape[1], rank}, Role::kEmbeddingB);
    return absl::OkStatus();
  }
  // PEFT takes the weights of fused experts for [experts, in, out], whichever they are.
  const int64_t experts = base.shape.size() == 3 ? base.shape[0] : 1;
  const int64_t in = base.shape[base.transposed ? 0 : 1];
  const int64_t out = base.elements() / in / experts;
  add(kLoraA, {rank * experts, in}, Role::kLoraA);
  add(kLoraB, {out, rank * experts}, Role::kLoraB);
  if (lora.dora) add(kMagnitude, {out}, Role::kMagnitude);
  return absl::OkStatus();
}

bool IsBareWeight(const Parameter& parameter) {
  return parameter.role == Role::kOther &&
         (parameter.shape.size() == 2 || parameter.shape.size() == 3);
}

// Returns the number of weights that got an adapter.
absl::StatusOr<int> Attach(const Lora& lora, const Matcher& is_target,
                           const Matcher& is_target_parameter, Model& model) try {
  model.lora = lora;
  std::vector<Parameter> bare;
  for (Parameter& parameter : model.parameters) {
    parameter.trainable = std::ranges::any_of(lora.modules_to_save, [&](const std::string& each) {
      return IsWithin(model, parameter, each);
    });
    if (parameter.trainable) continue;
    parameter.type = model.config.declared_type;
    if (IsBareWeight(parameter) && is_target_parameter(parameter.name, false))
      bare.push_back(parameter);
  }
  int attached = static_cast<int>(bare.size());
  for (const Parameter& base : Matrices(model)) {
    if (base.trainable || !is_target(base.module(), base.role == Role::kLinear)) continue;
    ++attached;
    RETURN_IF_ERROR(AddPair(lora, base, base.module(), base.module(), model));
  }
  // PEFT wraps a module once for each of its weights, the last one outermost.
  std::map<std::string, std::string> prefixes;
  for (const Parameter& base : bare | std::views::reverse) {
    std::string& prefix = prefixes.try_emplace(base.module(), base.module()).first->second;
    RETURN_IF_ERROR(AddPair(lora, base, base.name, prefix, model));
    prefix += ".base_layer";
  }
  return attached;
} catch (const std::regex_error&) {
  return Invalid(
      "A pattern of LoRA's is no regular expression that is supported. Name the layers instead.");
}

// One of PEFT's lists of names, or a regular expression.
Matcher PeftMatcher(const Settings& json, const char* key) {
  if (!json.Raw(key).is_string())
    return AnyOf(json.IsOn(key) ? json.Texts(key) : std::vector<std::string>());
  if (json.Text(key, "") == kAllLinear) return AnyOf(std::vector{std::string(kAllLinear)});
  try {
    return [pattern = std::regex(json.Text(key, ""))](const std::string& module, bool) {
      return std::regex_match(module, pattern);
    };
  } catch (const std::regex_error&) {
    json.Refuse(key, "that regular expression is not supported. List the layers instead.");
    return AnyOf(std::vector<std::string>());
  }
}

// Where several fit a name, PEFT goes by their order, which no map keeps.
template <typename Number>
absl::Status CheckPatterns(std::string_view field,
                           const std::vector<std::pair<std::string, Number>>& patterns,
                           const Model& model) {
  for (const Parameter& adapter : model.parameters) {
    if (adapter.role != Role::kLoraA && adapter.role != Role::kEmbeddingA) continue;
    const std::string target(absl::StripSuffix(adapter.adapts, ".weight"));
    std::set<Number> values;
    for (const auto& pattern : patterns) values.insert(Lookup<Number>({pattern}, target, 0));
    values.erase(0);
    if (values.size() > 1)
      return Invalid(field, " gives ", target, " several values. Let only one pattern fit it.");
  }
  return absl::OkStatus();
}

absl::Status CheckPatterns(const Lora& lora, const Model& model) {
  RETURN_IF_ERROR(CheckPatterns("rank_pattern", lora.ranks, model));
  return CheckPatterns("alpha_pattern", lora.alphas, model);
}

// For the tables that `wanted` picks, unless they are trained in another way.
void AttachRows(const Matcher& wanted, Model& model) {
  const Parameter embedding = model.embedding();
  const std::vector<Parameter> matrices = Matrices(model);
  const Parameter& head = matrices.back();
  const auto is_free = [&](const Parameter& table, const char* adapter) {
    return !table.trainable && model.Find(table.module() + adapter) == nullptr;
  };
  const Shape shape = {std::ssize(model.lora->tokens), embedding.shape[1]};
  if (shape[0] == 0 || head.name != model.head_weight() || head.shape[1] != shape[1]) return;
  // A tied head shares the embedding's.
  const bool in_embedding = wanted(embedding.module(), false) && is_free(embedding, kEmbeddingA) &&
                            (!model.config.tied || is_free(head, kLoraA));
  if (in_embedding)
    Add(embedding, embedding.module() + kTokenRows, shape, Role::kTokenRows, 1, model);
  if (wanted(model.head(), false) && is_free(head, kLoraA) &&
      !(in_embedding && model.config.tied)) {
    Add(head, head.module() + kTokenRows, shape, Role::kTokenRows, 1, model);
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
  for (const std::string& target : spec.target_parameters()) {
    if (std::ranges::none_of(model.parameters, [&](const Parameter& each) {
          return IsBareWeight(each) && AnyOf(std::vector{target})(each.name, false);
        })) {
      return Invalid("model.lora.target_parameters: the model has no weight called \"", target,
                     "\", outside its linear layers.");
    }
  }
  const Lora lora{.rank = spec.rank(),
                  .alpha = spec.alpha(),
                  .dropout = spec.dropout(),
                  .rank_stabilized = spec.use_rslora(),
                  .dora = spec.use_dora(),
                  .ranks = {spec.rank_pattern().begin(), spec.rank_pattern().end()},
                  .alphas = {spec.alpha_pattern().begin(), spec.alpha_pattern().end()},
                  .modules_to_save = {spec.modules_to_save().begin(), spec.modules_to_save().end()},
                  .tokens = {source.trained_tokens().begin(), source.trained_tokens().end()}};
  const Matcher targets =
      Narrowed(AnyOf(spec.targets()), AnyOf(spec.exclude_modules()),
               {spec.layers_to_transform().begin(), spec.layers_to_transform().end()});
  ASSIGN_OR_RETURN(const int attached,
                   Attach(lora, targets, AnyOf(spec.target_parameters()), model));
  if (attached == 0) {
    return Invalid(spec.modules_to_save().empty()
                       ? "model.lora.exclude_modules or layers_to_transform leaves out"
                       : "model.lora.modules_to_save takes in",
                   " all of model.lora.targets.");
  }
  RETURN_IF_ERROR(CheckPatterns(lora, model));
  AttachRows([](const std::string&, bool) { return true; }, model);
  return absl::OkStatus();
}

absl::Status AddPeftAdapters(const std::string& adapter_config_json, Model& model) {
  ASSIGN_OR_RETURN(const Settings json, Settings::Parse(adapter_config_json));
  if (json.Text("peft_type", "") != "LORA") json.Refuse("peft_type", "only LORA is supported.");
  if (json.Text("bias", "none") != "none") json.Refuse("bias", "only none is supported.");
  for (const char* key : {"use_qalora", "lora_bias", "layer_replication", "layers_pattern",
                          "alora_invocation_tokens", "arrow_config"}) {
    if (json.IsOn(key)) json.Refuse(key, "that is not supported.");
  }
  // These rewrite the base weights when PEFT loads the adapter.
  if (const nlohmann::json& init = json.Raw("init_lora_weights");
      init.is_string() && init != "gaussian" && init != "eva" && init != "orthogonal") {
    json.Refuse("init_lora_weights", "convert the adapter to plain LoRA with PEFT first.");
  }
  Lora lora{.rank = json.Integer("r", 1, 65536, 8),
            .alpha = json.Positive("lora_alpha", 8),
            .dropout = json.Share("lora_dropout", 0),
            .rank_stabilized = json.Flag("use_rslora", false),
            .dora = json.Flag("use_dora", false),
            .modules_to_save = json.IsOn("modules_to_save") ? json.Texts("modules_to_save")
                                                            : std::vector<std::string>()};
  for (const auto& each : json.Raw("rank_pattern").items()) {
    lora.ranks.emplace_back(each.key(), json.Child("rank_pattern").Integer(each.key(), 1, 65536));
  }
  for (const auto& each : json.Raw("alpha_pattern").items()) {
    lora.alphas.emplace_back(each.key(), json.Child("alpha_pattern").Positive(each.key()));
  }
  const auto saves = [&](const std::string& weight) {
    return std::ranges::any_of(lora.modules_to_save,
                               [&](const std::string& each) { return IsWithin(weight, each); });
  };
  if (model.config.tied && saves(model.embedding().name) != saves(model.head_weight()) &&
      !json.Flag("ensure_weight_tying", false)) {
    json.Refuse("modules_to_save", "it would part the embedding from the head that is tied to it.");
  }

  constexpr char kKey[] = "target_modules";
  std::vector<int> layers;
  for (const nlohmann::json& index : json.Raw("layers_to_transform")) {
    if (!index.is_number_unsigned()) json.Refuse("layers_to_transform", "it must list indices.");
    if (index.is_number_unsigned()) layers.push_back(index);
  }
  // PEFT does not hold a layer that is named in full to layers_to_transform.
  const Matcher listed = [&](const std::string& module, bool) {
    return json.Raw(kKey).is_array() &&
           std::ranges::count(json.Raw(kKey), nlohmann::json(module)) > 0;
  };
  const Matcher excluded = PeftMatcher(json, "exclude_modules");
  const Matcher narrowed = Narrowed(PeftMatcher(json, kKey), excluded, layers);
  const Matcher targets = [&](const std::string& module, bool in_block) {
    return narrowed(module, in_block) || (listed(module, false) && !excluded(module, false));
  };
  ASSIGN_OR_RETURN(const int attached,
                   Attach(lora, targets, PeftMatcher(json, "target_parameters"), model));
  RETURN_IF_ERROR(CheckPatterns(lora, model));
  if (attached == 0) json.Refuse(kKey, "it names no linear layer or embedding of the model.");
  if (attached > 0) AttachPeftRows(json, model);
  return json.status();
}

std::string PeftConfig(const Model& model, const Lora& lora, const v1::ModelSpec& spec,
                       const v1::ModelSource& source) {
  std::set<std::string> adapted;
  std::set<std::string> bare;
  for (const Parameter& parameter : model.parameters) {
    if (parameter.role != Role::kLoraA && parameter.role != Role::kEmbeddingA) continue;
    const Parameter* base = model.Find(parameter.adapts);
    if (base != nullptr && IsBareWeight(*base)) {
      bare.insert(base->name);
    } else {
      adapted.emplace(absl::StripSuffix(parameter.adapts, ".weight"));
    }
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
    // transformers' module may have layers of that name which the text does not pass through.
    targets.insert(model.module || partly_adapted.contains(LastPart(module)) ? module
                                                                             : LastPart(module));
  }
  const bool transposed = std::ranges::any_of(model.parameters, &Parameter::transposed);
  nlohmann::json config = {
      {"peft_type", "LORA"},
      {"task_type", "CAUSAL_LM"},
      {"base_model_name_or_path", spec.has_job() ? source.folder() : spec.path()},
      {"r", lora.rank},
      {"lora_alpha", lora.alpha},
      {"lora_dropout", lora.dropout},
      {"use_rslora", lora.rank_stabilized},
      {"target_modules", targets},
      {"fan_in_fan_out", transposed},
      {"bias", "none"},
      {"inference_mode", true}};
  if (lora.dora) config["use_dora"] = true;
  if (!bare.empty()) config["target_parameters"] = bare;
  for (const auto& [pattern, rank] : lora.ranks) config["rank_pattern"][pattern] = rank;
  for (const auto& [pattern, alpha] : lora.alphas) config["alpha_pattern"][pattern] = alpha;
  std::set<std::string> saved(lora.modules_to_save.begin(), lora.modules_to_save.end());
  if (model.module) {
    // In full, or PEFT would look for the other towers' modules of those names too.
    saved.clear();
    for (const Parameter& parameter : model.parameters) {
      if (parameter.trainable && !parameter.is_adapter()) saved.insert(parameter.module());
    }
  }
  if (model.config.tied && model.embedding().trainable)
    saved.insert({LastPart(model.UnitName(0)), model.head()});
  if (!saved.empty()) config["modules_to_save"] = saved;
  for (const std::string& table : ModulesWith(model, kTokenRows)) {
    config["trainable_token_indices"][LastPart(table)] = lora.tokens;
  }
  if (!source.revision().empty()) config["revision"] = source.revision();
  return config.dump(2) + "\n";
}

}  // namespace ballast
