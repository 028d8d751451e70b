#include "worker/trainer/kernels/fused/cpu.h"

namespace ballast::fused {

std::vector<InstructionSet> InstructionSets() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  if (__builtin_cpu_supports("x86-64-v4")) {
    sets.push_back({"AVX512", RunRows<Vectors::kAvx512>, RunMatmul<Vectors::kAvx512>});
  }
  if (__builtin_cpu_supports("x86-64-v3")) {
    sets.push_back({"AVX2", RunRows<Vectors::kAvx2>, RunMatmul<Vectors::kAvx2>});
  }
#endif
  sets.push_back({"baseline", RunRows<Vectors::kBaseline>, RunMatmul<Vectors::kBaseline>});
  return sets;
}

}  // namespace ballast::fused
