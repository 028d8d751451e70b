#include "tests/kernels/checks.h"

#include <iostream>

#include "absl/strings/str_cat.h"
#include "common/base/version.h"
#include "worker/trainer/device/capability.h"
#include "worker/trainer/device/cuda.h"
#include "worker/trainer/kernels/fused_kernels.h"

namespace ballast {

at::Tensor Subject::Random(at::IntArrayRef shape, double deviation) const {
  return (at::randn(shape) * deviation).to(type).to(at::kDouble).requires_grad_();
}

at::Tensor Subject::Put(const at::Tensor& x, at::ScalarType as) const {
  return x.detach().to(kernels.device(), as, /*non_blocking=*/false, /*copy=*/true);
}

void Subject::ExpectNear(const at::Tensor& found, const at::Tensor& wanted, std::string_view what,
                         double times) const {
  const double tolerance =
      times * (type == at::kFloat ? 1e-5 : (type == at::kHalf ? 0x1p-8 : 0x1p-5));
  Expect(found.sizes() == wanted.sizes(), absl::StrCat(what, " has the wrong shape"));
  const at::Tensor scale = wanted.abs() + wanted.square().mean().sqrt() + 1e-30;
  const auto error = ((found.cpu().to(at::kDouble) - wanted).abs() / scale).max().item<double>();
  Expect(error <= tolerance, absl::StrCat(what, " is off by ", error, ", above ", tolerance));
}

void Expect(bool holds, std::string_view what) {
  if (!holds) throw std::runtime_error(std::string(what));
}

namespace {

// Prints one line for each check.
bool Passes(const std::vector<Check>& checks, std::string_view set, const Kernels& kernels,
            bool is_ampere_or_later) {
  bool passed = true;
  for (const Check& check : checks) {
    std::string failure;
    for (const at::ScalarType type : {at::kFloat, at::kHalf, at::kBFloat16}) {
      if (type == at::kBFloat16 && !kernels.device().is_cpu() && !is_ampere_or_later) continue;
      at::manual_seed(1);
      try {
        check.run({.kernels = kernels, .type = type, .has_cuda_flash = is_ampere_or_later});
      } catch (const c10::Error& error) {
        absl::StrAppend(&failure, " ", c10::toString(type), ": ", error.msg(), ".");
      } catch (const std::exception& error) {
        absl::StrAppend(&failure, " ", c10::toString(type), ": ", error.what(), ".");
      }
    }
    std::cout << (failure.empty() ? "ok " : "FAILED ") << set << ": " << check.name << '.'
              << failure << '\n'
              << std::flush;
    passed = passed && failure.empty();
  }
  return passed;
}

int Run(const std::vector<std::string>& words) {
  const std::string name = words.empty() ? "cpu" : words.front();
  if (words.size() > 1 || (name != "cpu" && name != "cuda")) {
    std::cerr << "Usage: ballast-kernel-tests [cpu|cuda]\n";
    return 2;
  }
  at::set_num_threads(1);
  const at::Device device(name == "cpu" ? "cpu" : "cuda:0");
  const absl::StatusOr<v1::Gpu> gpu = device.is_cpu() ? v1::Gpu() : OpenCuda(0);
  Expect(gpu.ok(), gpu.status().message());
  const bool is_ampere_or_later = IsAmpereOrLater(gpu->compute_capability());
  const LibTorchKernels plain(device);
  bool passed = Passes(KernelChecks(), "libtorch", plain, is_ampere_or_later);
  passed &= Passes(AttentionChecks(), "libtorch", plain, is_ampere_or_later);
  for (const fused::InstructionSet& set : fused::InstructionSets()) {
    passed &= Passes(KernelChecks(), absl::StrCat("fused, ", device.is_cpu() ? set.name : "CUDA"),
                     FusedKernels(device, set), is_ampere_or_later);
    if (!device.is_cpu()) break;
  }
  return passed ? 0 : 1;
}

}  // namespace
}  // namespace ballast

int main(int argc, char** argv) {
  if (ballast::AnswerVersion(argc, argv)) return 0;
  try {
    return ballast::Run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
