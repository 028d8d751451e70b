// What transformers and bitsandbytes quantise, and how they save it.
#pragma once

#include <optional>

#include "worker/trainer/model/weight_files.h"

namespace ballast {

// How the model's files hold its linear layers. Refuses any quantization_config but NF4's.
absl::StatusOr<Quantization> StoredQuantization(const v1::ModelSource& source);

// Marks the parameters that ranks keep in 4 bits, once the adapters have been added.
absl::Status ChooseQuantized(const v1::ModelSpec& spec, const v1::ModelSource& source,
                             Model& model);

// If `codes` is a quantised matrix, takes its other tensors out of `unclaimed`, and checks all
// against the parameter.
absl::StatusOr<std::optional<WeightFiles::Nf4Location>> ClaimNf4(
    const WeightFiles::Location& codes, const Parameter& parameter,
    std::map<std::string, WeightFiles::Location>& unclaimed);

}  // namespace ballast
