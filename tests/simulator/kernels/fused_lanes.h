#pragma once

#include "worker/trainer/kernels/fused/work.h"

namespace ballast::simulator {

// One lane of the kernel in cuda_rows.cu that would be launched for `work`.
template <bool kTraced>
void (*LaneOf(const fused::Work& work))(void** arguments);

}  // namespace ballast::simulator
