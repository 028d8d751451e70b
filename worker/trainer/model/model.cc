#include "worker/trainer/model/model.h"

#include <algorithm>

namespace ballast {

const Parameter* Model::Find(std::string_view name) const {
  const auto found = std::ranges::find(parameters, name, &Parameter::name);
  return found == parameters.end() ? nullptr : &*found;
}

int Model::FirstTrainedUnit() const {
  return std::ranges::any_of(parameters,
                             [](const Parameter& each) { return each.unit == 0 && each.trainable; })
             ? 0
             : 1;
}

bool Model::TrainsHead() const {
  const Parameter* own = Find(head_weight());
  return (own != nullptr ? *own : embedding()).trainable;
}

bool Model::IsQuantized() const { return std::ranges::any_of(parameters, &Parameter::quantized); }

int64_t Model::CountParameters(bool trainable_only) const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters) {
    if (parameter.trainable || !trainable_only) count += parameter.elements();
  }
  return count;
}

}  // namespace ballast
