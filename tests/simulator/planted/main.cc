// planted-faults FAULT launches a kernel with that fault, or with none. It prints CUDA's error, and
// then the first value.
#include <cuda_runtime_api.h>

#include <array>
#include <iostream>
#include <numeric>
#include <string_view>

#include "tests/simulator/planted/kernels.h"

int main(int argc, char** argv) {
  using ballast::planted::Flaw;
  using ballast::planted::kLanes;
  const std::string_view fault = argc > 1 ? argv[1] : "";
  std::array<float, kLanes> host{};
  std::iota(host.begin(), host.end(), 0);
  void* values = nullptr;
  cudaMalloc(&values, 2 * sizeof host);
  cudaMemcpy(values, host.data(), sizeof host, cudaMemcpyHostToDevice);

  ballast::planted::Reverse job{static_cast<float*>(values), Flaw::kNone};
  if (fault == "no-barrier") job.flaw = Flaw::kNoBarrier;
  if (fault == "barrier-for-some") job.flaw = Flaw::kBarrierForSome;
  if (fault == "past-the-end") job.flaw = Flaw::kPastTheEnd;
  if (fault == "host-pointer") job.values = host.data();
  int lanes = fault == "too-many-lanes" ? 2048 : kLanes;
  if (fault == "past-its-bounds") lanes *= 2;
  const size_t shared_bytes = fault == "too-much-shared-memory" ? 64 << 10 : 0;
  void* argument = &job;
  std::cout << cudaLaunchKernel(ballast::planted::ReverseKernel(), 1, lanes, &argument,
                                shared_bytes, nullptr);
  cudaMemcpy(host.data(), values, sizeof host, cudaMemcpyDeviceToHost);
  std::cout << ' ' << host[0] << '\n';
}
