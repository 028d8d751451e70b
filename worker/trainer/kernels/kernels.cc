#include "worker/trainer/kernels/kernels.h"

#include <algorithm>

#include "worker/trainer/format/nf4.h"
#include "worker/trainer/kernels/choices.h"
#include "worker/trainer/kernels/code_book.h"
#include "worker/trainer/kernels/fused_kernels.h"

namespace ballast {

Kernels::Kernels(at::Device device)
    : device_(device),
      quantizers_{Quantizer(true, device), Quantizer(false, device)},
      nf4_levels_(at::tensor(Nf4Levels(), at::kFloat).to(device)),
      nf4_scale_book_(at::tensor(Nf4ScaleBook(), at::kFloat).to(device)) {}

at::Tensor Kernels::Nf4Scales(const at::Tensor& groups) const {
  const at::Tensor tail = groups.slice(1, nf4::kCodeBytes).to(device_);
  if (groups.size(1) == nf4::kSingleGroupBytes) return tail.view(at::kFloat);
  const at::Tensor numbers = tail.slice(1, nf4::kGroupBlocks).view(at::kFloat);
  return nf4_scale_book_.index_select(0, tail.slice(1, 0, nf4::kGroupBlocks).to(at::kInt).flatten())
      .view({-1, nf4::kGroupBlocks})
      .mul_(numbers.narrow(1, 0, 1))
      .add_(numbers.narrow(1, 1, 1));
}

std::unique_ptr<Kernels> ChooseKernels(std::string_view choice, at::Device device) {
  if (!UsesFusedKernels(choice)) return std::make_unique<LibTorchKernels>(device);
  // As LibTorch's choice, so that ATEN_CPU_CAPABILITY holds for all kernels.
  const std::vector<fused::InstructionSet> sets = fused::InstructionSets();
  const auto set = std::ranges::find(sets, at::get_cpu_capability(), &fused::InstructionSet::name);
  return std::make_unique<FusedKernels>(device, set == sets.end() ? sets.back() : *set);
}

}  // namespace ballast
