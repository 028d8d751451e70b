#pragma once

#include "worker/trainer/model/network.h"

namespace ballast {

// The whole life of a rank that an agent has started.
[[noreturn]] void RunRank(const OpenTransformers& open_module);

}  // namespace ballast
