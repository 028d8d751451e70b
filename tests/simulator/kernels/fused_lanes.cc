// Compiled twice: plain, and traced.
#include "tests/simulator/kernels/fused_lanes.h"

#include "tests/simulator/kernels/on_host.h"

// The trainer's own would otherwise clash with these copies.
#define LaunchRows BALLAST_LAUNCH_ROWS
#include "worker/trainer/kernels/fused/cuda_rows.cu"  // NOLINT(bugprone-suspicious-include)

namespace ballast::simulator {

template <>
void (*LaneOf<BALLAST_TRACED>(const fused::Work& work))(void** arguments) {
  void (*lane)(void**) = nullptr;
  std::visit(
      [&]<typename Kernel>(const Kernel& kernel) {
        fused::WithType(kernel.type, [&]<typename T>(T) {
          lane = [](void** arguments) {
            fused::RunRow<T, Kernel>(*static_cast<const Kernel*>(arguments[0]));
          };
        });
      },
      work);
  return lane;
}

}  // namespace ballast::simulator
