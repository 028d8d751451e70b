// ballast-kernel-tests holds each set of kernels to plain formulas, differentiated by autograd in
// fp64 on the CPU. A check throws if it fails.
#pragma once

#include <string_view>
#include <vector>

#include "worker/trainer/kernels/kernels.h"

namespace ballast {

// What is being checked.
struct Subject {
  const Kernels& kernels;
  at::ScalarType type;
  bool has_cuda_flash = false;

  // Normal values that `type` holds exactly, in fp64 on the CPU, as a leaf of autograd.
  at::Tensor Random(at::IntArrayRef shape, double deviation = 1) const;
  // A copy on the device, in `type` or another.
  at::Tensor Put(const at::Tensor& x) const { return Put(x, type); }
  at::Tensor Put(const at::Tensor& x, at::ScalarType as) const;
  // To a few roundings in `type`, of each value or of a typical one; `times` as many if given.
  void ExpectNear(const at::Tensor& found, const at::Tensor& wanted, std::string_view what,
                  double times = 1) const;
};

void Expect(bool holds, std::string_view what);

struct Check {
  std::string_view name;
  void (*run)(const Subject&);
};

std::vector<Check> KernelChecks();
std::vector<Check> AttentionChecks();

}  // namespace ballast
