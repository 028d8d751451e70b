// The number formats and functions of the fused kernels, for the CPU's compiler and CUDA's alike.
// All arithmetic is in fp32; the 16-bit types are only loaded and stored.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define BALLAST_KERNEL __device__ __forceinline__
#else
// Never a function of its own, which the linker could take from another instruction set's copy.
#define BALLAST_KERNEL [[gnu::always_inline]] inline
#endif

namespace ballast::fused {

enum class Number : uint8_t { kFloat, kHalf, kBFloat16 };

#ifdef __CUDACC__
using Half = __half;
#else
using Half = _Float16;
#endif
enum class BFloat16 : uint16_t {};  // NOLINT(performance-enum-size): it is a bit pattern.

// Calls `function` with a value of the type.
template <typename Function>
void WithType(Number type, const Function& function) {
  if (type == Number::kFloat) return function(float{});
  return type == Number::kHalf ? function(Half{}) : function(BFloat16{});
}

template <typename To, typename From>
BALLAST_KERNEL To SameBits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

BALLAST_KERNEL float Widen(float x) { return x; }
BALLAST_KERNEL float Widen(Half x) { return static_cast<float>(x); }
BALLAST_KERNEL float Widen(BFloat16 x) { return SameBits<float>(static_cast<uint32_t>(x) << 16); }

// To the nearest, ties to even. What is too large becomes infinity.
BALLAST_KERNEL void Store(float x, float& to) { to = x; }
BALLAST_KERNEL void Store(float x, Half& to) { to = static_cast<Half>(x); }
BALLAST_KERNEL void Store(float x, BFloat16& to) {
  const auto bits = SameBits<uint32_t>(x);
  // Rounding could carry a NaN's bits over into zero.
  to = static_cast<BFloat16>(x != x ? 0x7FC0 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

// Within two units in the last place; 0 below -87, and flat above 88. Unlike the C library's, it
// is plain arithmetic, so it vectorises and is the same on both devices.
BALLAST_KERNEL float Exp(float x) {
  // Adding this leaves the nearest integer in the lowest bits.
  constexpr float kRounder = 0x1.8p23F;
  const float bounded = x > 88 ? 88 : (x < -87 ? -87 : x);
  const float shifted = (bounded * 1.442695041F) + kRounder;
  const float twos = shifted - kRounder;
  // ln 2 in two parts, the first short enough for an exact product.
  const float r = (bounded - (twos * 0.693359375F)) + (twos * 2.12194440e-4F);
  float series = 1.0F / 5040;
  series = (series * r) + (1.0F / 720);
  series = (series * r) + (1.0F / 120);
  series = (series * r) + (1.0F / 24);
  series = (series * r) + (1.0F / 6);
  series = (series * r) + 0.5F;
  series = (series * r) + 1;
  series = (series * r) + 1;
  const float power = SameBits<float>((SameBits<uint32_t>(shifted) + 127) << 23);
  return x < -87 ? 0 : series * power;
}

}  // namespace ballast::fused
