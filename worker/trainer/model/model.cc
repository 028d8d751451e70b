#include "worker/trainer/model/model.h"

#include <algorithm>
#include <cmath>

#include "worker/trainer/model/families/registry.h"
#include "worker/trainer/model/lora.h"

namespace ballast {

double Lora::scale() const {
  return alpha / (rank_stabilized ? std::sqrt(rank) : static_cast<double>(rank));
}

const Parameter* Model::Find(std::string_view name) const {
  const auto found = std::ranges::find(parameters, name, &Parameter::name);
  return found == parameters.end() ? nullptr : &*found;
}

int64_t Model::CountParameters(bool trainable_only) const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters) {
    if (parameter.trainable || !trainable_only) count += parameter.elements();
  }
  return count;
}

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
