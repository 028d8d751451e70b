#include "tests/simulator/kernels/on_host.h"

// nvcc's copy has that name.
#define ReverseKernel ReverseKernelOnHost
#include "tests/simulator/planted/kernels.cu"  // NOLINT(bugprone-suspicious-include)

namespace ballast::planted {
namespace {

void Lane(void** arguments) { RunReverse(*static_cast<const Reverse*>(arguments[0])); }

[[gnu::constructor]] void AddBody() {
  simulator::AddKernelBody("RunReverse", [](const simulator::Launch& launch) {
    const float* values = static_cast<const Reverse*>(launch.arguments[0])->values;
    simulator::RunKernel({"Reverse", kLanes, Lane, Lane}, launch,
                         {{values, kLanes * sizeof(float), true}}, 0);
  });
}

}  // namespace
}  // namespace ballast::planted
