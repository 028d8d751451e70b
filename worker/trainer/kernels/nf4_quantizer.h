// Makes the groups of format/nf4.h, on the host.
#pragma once

#include "worker/trainer/base/torch.h"

namespace ballast {

// A matrix's parts, each flat, as bitsandbytes keeps them.
struct Nf4Parts {
  at::Tensor codes;
  // For each block: in fp32; or with double quantisation, its code.
  at::Tensor scales;
  // With double quantisation.
  at::Tensor nested_scales;
  float offset = 0;
};

// With double quantisation, and bit for bit as bitsandbytes on one thread of a CPU.
Nf4Parts QuantizeNf4(const at::Tensor& values);

// Bytes, with a row for each group.
at::Tensor Nf4Groups(const Nf4Parts& parts);

}  // namespace ballast
