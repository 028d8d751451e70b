// What the trials of a sweep can take from each other. Pure.
#pragma once

#include "ballast/v1/plan.pb.h"

namespace ballast {

// Equal for trials that one preparation serves. Empty for a command.
std::string PreparationKey(const v1::JobSpec& spec);

// How many first steps come out the same, for two that share `plan`.
int SharedSteps(const v1::JobSpec& a, const v1::JobSpec& b, const v1::Plan& plan);

}  // namespace ballast
