#include "common/job/spec_fields.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "common/base/proto_json.h"

namespace ballast {

namespace {

void Flatten(const nlohmann::json& object, const std::string& prefix,
             std::map<std::string, std::string>& fields) {
  for (const auto& [key, value] : object.items()) {
    if (value.is_object()) {
      Flatten(value, prefix + key + ".", fields);
    } else if (!value.empty()) {
      const nlohmann::json& shown = value.is_array() && value.size() == 1 ? value[0] : value;
      fields[prefix + key] = shown.is_string() ? shown.get<std::string>() : shown.dump();
    }
  }
}

}  // namespace

std::map<std::string, std::string> FieldsOf(const v1::JobSpec& spec) {
  std::map<std::string, std::string> fields;
  Flatten(nlohmann::json::parse(ToJson(spec)), "", fields);
  return fields;
}

std::vector<v1::Change> ChangesBetween(const v1::JobSpec& before, const v1::JobSpec& after) {
  std::map<std::string, v1::Change> all;
  for (const auto& [field, value] : FieldsOf(before)) all[field].set_before(value);
  for (const auto& [field, value] : FieldsOf(after)) all[field].set_after(value);
  std::vector<v1::Change> changes;
  for (const auto& [field, change] : all) {
    if (change.before() != change.after()) changes.emplace_back(change).set_field(field);
  }
  return changes;
}

std::string DescribeChange(const v1::Change& change) {
  const auto shown = [](const std::string& value) { return value.empty() ? "null" : value; };
  return absl::StrCat(change.field(), " ", shown(change.before()), " -> ", shown(change.after()));
}

v1::JobSpec StepSettingsOf(const v1::JobSpec& spec) {
  v1::JobSpec part;
  *part.mutable_resources() = spec.resources();
  part.mutable_resources()->clear_min_ranks();
  v1::TrainingSpec& training = *part.mutable_training() = spec.training();
  training.clear_evaluate_every();
  training.clear_samples();
  training.clear_sample_tokens();
  training.clear_early_stopping();
  *part.mutable_optimizer() = spec.optimizer();
  *part.mutable_loss_scale() = spec.loss_scale();
  v1::RecoverySpec& recovery = *part.mutable_recovery() = spec.recovery();
  recovery.clear_max_restarts();
  recovery.clear_hang_timeout();
  return part;
}

v1::JobSpec WithStepSettings(v1::JobSpec spec, const v1::JobSpec& settings) {
  v1::TrainingSpec own = spec.training();
  v1::TrainingSpec& training = *spec.mutable_training() = settings.training();
  if (own.has_evaluate_every()) training.set_evaluate_every(own.evaluate_every());
  if (own.has_sample_tokens()) training.set_sample_tokens(own.sample_tokens());
  training.mutable_samples()->Swap(own.mutable_samples());
  if (own.has_early_stopping()) *training.mutable_early_stopping() = own.early_stopping();
  *spec.mutable_resources() = settings.resources();
  *spec.mutable_optimizer() = settings.optimizer();
  *spec.mutable_loss_scale() = settings.loss_scale();
  spec.mutable_recovery()->clear_spike_factor();
  spec.mutable_recovery()->MergeFrom(settings.recovery());
  return spec;
}

}  // namespace ballast
