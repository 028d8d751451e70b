// What a model needs for the special tokens of a chat template that it was not made for.
#pragma once

#include <string>
#include <vector>

#include "worker/trainer/model/weight_files.h"

namespace ballast {

inline constexpr char kGenerationConfig[] = "generation_config.json";

// The plan's template tokens that the base never learned. Adapters in the blocks cannot teach it to
// write one whose row in the head is like its neighbour's. It is all of them if the base does not
// stop at the end of a turn, and else those whose row is another's or zero.
absl::StatusOr<std::vector<int32_t>> UnlearnedTokens(const v1::Plan& plan, const Model& model,
                                                     const WeightFiles& files);

// Those that end a completion.
std::vector<int32_t> StopTokens(const v1::Plan& plan);

// The base's own, with the tokens that end a turn among those that stop it. Empty if none is
// needed.
std::string GenerationConfig(const v1::Plan& plan);

}  // namespace ballast
