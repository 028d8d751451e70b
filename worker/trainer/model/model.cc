#include "worker/trainer/model/model.h"

#include <algorithm>
#include <cmath>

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

}  // namespace ballast
