// A launch is refused as the card would refuse it. Otherwise its values come from one of two
// places: a kernel's own body, compiled for the host, or the LibTorch operator that launched it.
#pragma once

#include <functional>
#include <string>

#include "tests/simulator/runtime/streams.h"

namespace ballast::simulator {

// While one lives, it gets its thread's launches of kernels that have no body here, cuBLAS's too.
class OperatorScope {
 public:
  OperatorScope();
  ~OperatorScope();
  OperatorScope(const OperatorScope&) = delete;
  OperatorScope& operator=(const OperatorScope&) = delete;

  // A fault if there is none: nothing would compute the kernel's values.
  static void NoteLaunch(const std::string& kernel, cudaStream_t stream);

  int launches() const { return launches_; }
  cudaStream_t stream() const { return stream_; }

 private:
  OperatorScope* outer_;
  int launches_ = 0;
  cudaStream_t stream_ = nullptr;
};

struct Launch {
  dim3 grid;
  dim3 block;
  void** arguments;
  cudaStream_t stream;
};

// For the kernels whose demangled name has `name_part` in it.
void AddKernelBody(const std::string& name_part, std::function<void(const Launch&)> run);

// What cudaGetLastError will say on this thread. Returns `error`.
cudaError_t Refuse(cudaError_t error);

}  // namespace ballast::simulator
