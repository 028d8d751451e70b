// Runs the kernels of work.h on a CPU, in loops that the compiler vectorises.
#include "worker/trainer/kernels/fused/cpu.h"

namespace ballast::fused {
namespace {

struct VectorTeam {
  float* scratch;

  static bool leads() { return true; }

  template <typename Function>
  BALLAST_KERNEL static void Each(int count, const Function& function) {
#pragma omp simd
    for (int i = 0; i < count; ++i) function(i);
  }

  // The order is spelled out, so it is the same for every width of vector.
  template <typename Function, typename Join>
  BALLAST_KERNEL static float Reduce(int count, float start, const Function& function,
                                     const Join& join) {
    constexpr int kLanes = 32;
    float lanes[kLanes];
    Each(kLanes, [&](int lane) { lanes[lane] = start; });
    int done = 0;
    const auto take = [&](int lane) { lanes[lane] = join(lanes[lane], function(done + lane)); };
    for (; done + kLanes <= count; done += kLanes) Each(kLanes, take);
    Each(count - done, take);
#pragma unroll
    for (int half = kLanes / 2; half > 0; half /= 2) {
      for (int lane = 0; lane < half; ++lane) lanes[lane] = join(lanes[lane], lanes[lane + half]);
    }
    return lanes[0];
  }

  template <typename Function>
  BALLAST_KERNEL static float Sum(int count, const Function& function) {
    return Reduce(count, 0, function, [](float a, float b) { return a + b; });
  }

  template <typename Function>
  BALLAST_KERNEL static float Max(int count, const Function& function) {
    return Reduce(count, -INFINITY, function, [](float a, float b) { return b > a ? b : a; });
  }
};

// `kernel` is a copy, which the rows' stores cannot be suspected of changing.
template <typename T, typename Kernel>
[[gnu::noinline]] void Run(const Kernel kernel, int64_t begin, int64_t end) {
  alignas(64) float scratch[kScratchValues];
  for (int64_t row = begin; row < end; ++row) kernel.template Row<T>(VectorTeam{scratch}, row);
}

}  // namespace

template <>
void RunRows<Vectors::BALLAST_VECTORS>(const Work& work, int64_t begin, int64_t end) {
  std::visit(
      [&](const auto& kernel) {
        WithType(kernel.type, [&](auto value) { Run<decltype(value)>(kernel, begin, end); });
      },
      work);
}

}  // namespace ballast::fused
