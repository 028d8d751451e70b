// The fused kernels of the update. Their row is one block of a shard.
#pragma once

#include "worker/trainer/kernels/fused/numbers.h"

namespace ballast::fused {

inline constexpr int kBlockValues = 256;

// The norm and the finite check in one: a sum of squares is not finite if any value is not.
struct BlockSquares {
  static constexpr int kLanes = 32;
  Number type;
  const float* values;
  float* sums;

  template <typename T, typename Team>
  BALLAST_KERNEL void Row(const Team& team, int64_t row) const {
    const float* x = values + (row * kBlockValues);
    const float sum = team.Sum(kBlockValues, [=](int i) { return x[i] * x[i]; });
    if (team.leads()) sums[row] = sum;
  }
};

// One moment of a piece of a parameter.
struct Moment {
  // In fp32; or, where this is null, as kernels/quantizer.h describes.
  float* values;
  uint8_t* codes;
  float* scales;
  const float* book;
  const float* borders;

  template <typename Team>
  BALLAST_KERNEL float* Open(const Team& team, int64_t row, float* scratch) const {
    if (values != nullptr) return values + (row * kBlockValues);
    const uint8_t* code = codes + (row * kBlockValues);
    const float* entries = book;
    const float scale = scales[row];
    team.Each(kBlockValues, [=](int i) { scratch[i] = entries[code[i]] * scale; });
    return scratch;
  }

  template <typename Team>
  BALLAST_KERNEL void Close(const Team& team, int64_t row, const float* opened) const {
    if (values != nullptr) return;
    uint8_t* code = codes + (row * kBlockValues);
    const float* limits = borders;
    const float scale = team.Max(kBlockValues, [=](int i) { return fabsf(opened[i]); });
    const float divisor = scale > 0 ? scale : 1;
    team.Each(kBlockValues, [=](int i) {
      const float fraction = opened[i] / divisor;
      int below = 0;
#pragma unroll
      for (int step = 128; step > 0; step /= 2) {
        below += limits[below + step - 1] < fraction ? step : 0;
      }
      code[i] = static_cast<uint8_t>(below);
    });
    if (team.leads()) scales[row] = scale;
  }
};

// Unscales, clips, updates and casts.
struct AdamW {
  static constexpr int kLanes = 128;
  struct Rates {
    // The clipping factor over the loss scale.
    float gradient_factor;
    // What weight decay leaves.
    float kept;
    float one_less_beta1;
    float beta2;
    float one_less_beta2;
    float epsilon;
    // These two hold the bias corrections.
    float step_size;
    float deviation_factor;
  };

  // Of `copy`.
  Number type;
  Rates rates;
  float* weights;
  const float* gradient;
  Moment first;
  Moment second;
  // If not null, it gets the new weights too.
  void* copy;

  template <typename T, typename Team>
  BALLAST_KERNEL void Row(const Team& team, int64_t row) const {
    float* w = weights + (row * kBlockValues);
    const float* scaled = gradient + (row * kBlockValues);
    float* mean = first.Open(team, row, team.scratch);
    float* square = second.Open(team, row, team.scratch + kBlockValues);
    const Rates r = rates;
    team.Each(kBlockValues, [=](int i) {
      const float g = scaled[i] * r.gradient_factor;
      const float m = mean[i] + ((g - mean[i]) * r.one_less_beta1);
      const float v = (square[i] * r.beta2) + (r.one_less_beta2 * g * g);
      mean[i] = m;
      square[i] = v;
      w[i] = (w[i] * r.kept) - (r.step_size * m / ((sqrtf(v) * r.deviation_factor) + r.epsilon));
    });
    if (copy != nullptr) {
      T* cast = static_cast<T*>(copy) + (row * kBlockValues);
      team.Each(kBlockValues, [=](int i) { Store(w[i], cast[i]); });
    }
    first.Close(team, row, mean);
    second.Close(team, row, square);
  }
};

}  // namespace ballast::fused
