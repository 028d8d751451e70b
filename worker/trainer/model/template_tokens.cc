#include "worker/trainer/model/template_tokens.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace ballast {
namespace {

using Json = nlohmann::ordered_json;

// transformers makes one from config.json where the file is missing.
Json BaseGenerationConfig(const v1::ModelSource& source) {
  Json own = Json::parse(source.generation_config_json(), nullptr, /*allow_exceptions=*/false);
  if (own.is_object()) return own;
  const Json config = Json::parse(source.config_json());
  Json made = Json::object();
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (config.contains(key)) made[key] = config[key];
  }
  return made;
}

// One id, a list of them, or null.
std::vector<int32_t> IdsIn(const Json& config, const char* key) {
  std::vector<int32_t> ids;
  for (const Json& id : config.value(key, Json())) {
    if (id.is_number_integer()) ids.push_back(id);
  }
  return ids;
}

std::vector<int32_t> NewEndTokens(const v1::Plan& plan) {
  const std::vector<int32_t> known = IdsIn(BaseGenerationConfig(plan.model()), "eos_token_id");
  std::vector<int32_t> added(plan.end_of_turn_tokens().begin(), plan.end_of_turn_tokens().end());
  std::erase_if(added, [&](int32_t id) { return std::ranges::count(known, id) > 0; });
  return added;
}

absl::StatusOr<bool> HasNoRowOfItsOwn(int32_t id, const v1::Plan& plan,
                                      const WeightFiles::Location& head) {
  const Shape& shape = head.entry->shape;
  const auto read = [&](int64_t row) -> absl::StatusOr<std::string> {
    std::string bytes(shape[1] * SizeOf(head.entry->type), '\0');
    RETURN_IF_ERROR(head.file->Read(*head.entry, row * shape[1], shape[1], bytes.data()));
    return bytes;
  };
  ASSIGN_OR_RETURN(const std::string ours, read(id));
  std::vector<int32_t> others(plan.template_tokens().begin(), plan.template_tokens().end());
  others.insert(others.end(), {id - 1, id + 1});
  for (const int32_t other : others) {
    if (other == id || other < 0 || other >= shape[0]) continue;
    ASSIGN_OR_RETURN(const std::string theirs, read(other));
    if (ours == theirs) return true;
  }
  return ours.find_first_not_of('\0') == std::string::npos;
}

}  // namespace

absl::StatusOr<std::vector<int32_t>> UnlearnedTokens(const v1::Plan& plan, const Model& model,
                                                     const WeightFiles& files) {
  const WeightFiles::Location* head =
      files.Find(model.config.tied ? model.embedding().name : model.head_weight());
  const bool knows_template = NewEndTokens(plan).empty();
  std::vector<int32_t> unlearned;
  for (const int32_t id : plan.template_tokens()) {
    if (id >= model.config.vocabulary) continue;
    bool is_unlearned = !knows_template;
    if (knows_template && head != nullptr) {
      ASSIGN_OR_RETURN(is_unlearned, HasNoRowOfItsOwn(id, plan, *head));
    }
    if (is_unlearned) unlearned.push_back(id);
  }
  return unlearned;
}

std::vector<int32_t> StopTokens(const v1::Plan& plan) {
  std::vector<int32_t> stops = IdsIn(BaseGenerationConfig(plan.model()), "eos_token_id");
  stops.insert(stops.end(), plan.end_of_turn_tokens().begin(), plan.end_of_turn_tokens().end());
  stops.insert(stops.end(), plan.prompts().stop_tokens().begin(),
               plan.prompts().stop_tokens().end());
  return stops;
}

std::string GenerationConfig(const v1::Plan& plan) {
  std::vector<int32_t> ends = NewEndTokens(plan);
  if (ends.empty()) return plan.model().generation_config_json();
  Json config = BaseGenerationConfig(plan.model());
  std::ranges::copy(IdsIn(config, "eos_token_id"), std::back_inserter(ends));
  config["eos_token_id"] = ends;
  config.erase("_from_model_config");
  return config.dump(2) + "\n";
}

}  // namespace ballast
