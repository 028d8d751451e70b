// Runs the kernels of work.h on a CPU, in loops that the compiler vectorises.
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "worker/trainer/kernels/fused/cpu.h"

namespace ballast::fused {
namespace {

struct VectorTeam {
  float* scratch;

  static bool leads() { return true; }
  static void Sync() {}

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

#ifdef __AVX2__
// NOLINTBEGIN(portability-simd-intrinsics): a compiler would gather the levels from memory.
BALLAST_KERNEL void LookUpSixteen(const uint8_t* bytes, const float* levels, float* out) {
  const __m128i pairs = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes));
  // Only the low half of each counts.
  const __m128i codes = _mm_unpacklo_epi8(_mm_srli_epi16(pairs, 4), pairs);
#ifdef __AVX512F__
  _mm512_store_ps(out, _mm512_permutexvar_ps(_mm512_cvtepu8_epi32(codes), _mm512_loadu_ps(levels)));
#else
  for (const int half : {0, 8}) {
    const __m256i index = _mm256_cvtepu8_epi32(half == 0 ? codes : _mm_srli_si128(codes, 8));
    _mm256_store_ps(out + half,
                    _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(levels), index),
                                     _mm256_permutevar8x32_ps(_mm256_loadu_ps(levels + 8), index),
                                     _mm256_castsi256_ps(_mm256_slli_epi32(index, 28))));
  }
#endif
}
// NOLINTEND(portability-simd-intrinsics)

template <typename T>
[[gnu::noinline]] void Run(const Dequantize kernel, int64_t begin, int64_t end) {
  alignas(64) float scales[nf4::kGroupBlocks];
  alignas(64) float found[nf4::kBlockValues];
  T* out = static_cast<T*>(kernel.out) + (begin * nf4::kGroupValues);
  for (int64_t row = begin; row < end; ++row) {
    const float offset = kernel.OpenScales(VectorTeam{scales}, row);
    const uint8_t* bytes = kernel.groups + (row * kernel.group_bytes);
    for (const float scale : scales) {
      for (int i = 0; i < nf4::kBlockValues; i += 16, bytes += 8) {
        LookUpSixteen(bytes, kernel.levels, found + i);
      }
      VectorTeam::Each(nf4::kBlockValues,
                       [&](int i) { Store(found[i] * (scale + offset), out[i]); });
      out += nf4::kBlockValues;
    }
  }
}
#endif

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
