#include "worker/trainer/kernels/kernels.h"

#include "worker/trainer/kernels/choices.h"
#include "worker/trainer/kernels/fused_kernels.h"

namespace ballast {

std::unique_ptr<Kernels> ChooseKernels(std::string_view choice, at::Device device) {
  if (!UsesFusedKernels(choice)) return std::make_unique<LibTorchKernels>(device);
  return std::make_unique<FusedKernels>(device, fused::InstructionSets().front());
}

}  // namespace ballast
