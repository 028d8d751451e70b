// Include this before a .cu file to compile its kernels for lanes.h.
#pragma once

#include <cuda_runtime.h>

#include "tests/simulator/kernels/lanes.h"

#undef __global__
#undef __shared__
#undef __launch_bounds__
#define __global__
// One block runs at a time.
#define __shared__ static
#define __launch_bounds__(lanes)
