#pragma once

#include <string>
#include <vector>

#include "ballast/v1/records.pb.h"

namespace ballast {

// The paths of those with the lowest validation losses.
std::vector<std::string> Best(const std::vector<v1::Checkpoint>& checkpoints, int count);

// The paths of the checkpoints, given oldest first, that are no longer wanted.
// Damaged ones count apart, so they never push out a good one. Pure.
std::vector<std::string> Expired(const std::vector<v1::Checkpoint>& checkpoints,
                                 const v1::CheckpointSpec& spec);

}  // namespace ballast
