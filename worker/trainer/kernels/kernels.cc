#include "worker/trainer/kernels/kernels.h"

#include <algorithm>

#include "worker/trainer/kernels/choices.h"
#include "worker/trainer/kernels/fused_kernels.h"

namespace ballast {

std::unique_ptr<Kernels> ChooseKernels(std::string_view choice, at::Device device) {
  if (!UsesFusedKernels(choice)) return std::make_unique<LibTorchKernels>(device);
  // As LibTorch's choice, so that ATEN_CPU_CAPABILITY holds for all kernels.
  const std::vector<fused::InstructionSet> sets = fused::InstructionSets();
  const auto set = std::ranges::find(sets, at::get_cpu_capability(), &fused::InstructionSet::name);
  return std::make_unique<FusedKernels>(device, set == sets.end() ? sets.back() : *set);
}

}  // namespace ballast
