// The fused kernels of the model's layers. work.h says how a kernel is written.
#pragma once

#include "worker/trainer/kernels/fused/numbers.h"

namespace ballast::fused {

template <typename T>
BALLAST_KERNEL T* RowOf(void* data, int64_t row, int64_t stride) {
  return static_cast<T*>(data) + (row * stride);
}

template <typename T, typename Team>
BALLAST_KERNEL float InverseRms(const Team& team, const T* x, int width, float epsilon) {
  const float squares = team.Sum(width, [=](int i) { return Widen(x[i]) * Widen(x[i]); });
  return 1 / sqrtf((squares / static_cast<float>(width)) + epsilon);
}

struct RmsNorm {
  static constexpr int kLanes = 256;
  Number type;
  int width;
  float epsilon;
  // Added to each weight.
  float offset;
  void* x;
  // If not null, it is added to `x`, in place, first.
  void* residual;
  void* weight;
  void* out;

  template <typename T, typename Team>
  BALLAST_KERNEL void Row(const Team& team, int64_t row) const {
    T* in = RowOf<T>(x, row, width);
    T* normed = RowOf<T>(out, row, width);
    const T* w = RowOf<T>(weight, 0, 0);
    const float shift = offset;
    if (residual != nullptr) {
      const T* other = RowOf<T>(residual, row, width);
      team.Each(width, [=](int i) { Store(Widen(in[i]) + Widen(other[i]), in[i]); });
    }
    const float inverse = InverseRms(team, in, width, epsilon);
    team.Each(width,
              [=](int i) { Store(Widen(in[i]) * inverse * (shift + Widen(w[i])), normed[i]); });
  }
};

// Its row is kTokens tokens, which share one part of the weight's gradient.
struct RmsNormBackward {
  static constexpr int kLanes = 256;
  static constexpr int kTokens = 16;
  Number type;
  int width;
  float epsilon;
  // Added to each weight.
  float offset;
  int64_t tokens;
  // The forward pass's result takes its place.
  void* gradient;
  void* x;
  void* weight;
  // If not null, it is added to the result.
  void* residual;
  void* out;
  float* weight_gradient_parts;

  template <typename T, typename Team>
  BALLAST_KERNEL void Row(const Team& team, int64_t row) const {
    float* part = RowOf<float>(weight_gradient_parts, row, width);
    const T* w = RowOf<T>(weight, 0, 0);
    const float shift = offset;
    team.Each(width, [=](int i) { part[i] = 0; });
    for (int64_t token = row * kTokens; token < tokens && token < (row + 1) * kTokens; ++token) {
      T* g = RowOf<T>(gradient, token, width);
      const T* in = RowOf<T>(x, token, width);
      T* result = RowOf<T>(out, token, width);
      const float inverse = InverseRms(team, in, width, epsilon);
      const float along = team.Sum(width, [=](int i) {
        const float term = Widen(g[i]) * (Widen(in[i]) * inverse);
        part[i] += term;
        return term * (shift + Widen(w[i]));
      });
      const float mean = along / static_cast<float>(width);
      const auto own = [=](int i) {
        const float normed = Widen(in[i]) * inverse;
        const float weighted = Widen(g[i]) * (shift + Widen(w[i]));
        Store(normed * (shift + Widen(w[i])), g[i]);
        return (weighted - (normed * mean)) * inverse;
      };
      if (residual == nullptr) {
        team.Each(width, [=](int i) { Store(own(i), result[i]); });
      } else {
        const T* other = RowOf<T>(residual, token, width);
        team.Each(width, [=](int i) { Store(own(i) + Widen(other[i]), result[i]); });
      }
    }
  }
};

// RoPE, in place. The backward pass is the same turn in the other direction.
struct Rotate {
  static constexpr int kLanes = 64;
  Number type;
  int heads;
  // Half a head's size.
  int pairs;
  float direction;
  int64_t stride;
  void* x;
  const float* cos;
  const float* sin;

  template <typename T, typename Team>
  BALLAST_KERNEL void Row(const Team& team, int64_t row) const {
    const float* c = cos + (row * pairs);
    const float* s = sin + (row * pairs);
    const float sign = direction;
    for (int head = 0; head < heads; ++head) {
      T* first = RowOf<T>(x, row, stride) + (2 * head * pairs);
      T* second = first + pairs;
      team.Each(pairs, [=](int i) {
        const float a = Widen(first[i]);
        const float b = Widen(second[i]);
        Store((a * c[i]) - (b * sign * s[i]), first[i]);
        Store((b * c[i]) + (a * sign * s[i]), second[i]);
      });
    }
  }
};

BALLAST_KERNEL float Sigmoid(float x) { return 1 / (1 + Exp(-x)); }

struct SwiGlu {
  static constexpr int kLanes = 256;
  Number type;
  int width;
  // A row holds `width` gates, then as many values.
  void* joined;
  void* out;

  template <typename T, typename Team>
  BALLAST_KERNEL void Row(const Team& team, int64_t row) const {
    const T* gate = RowOf<T>(joined, row, 2 * width);
    const T* up = gate + width;
    T* result = RowOf<T>(out, row, width);
    team.Each(width, [=](int i) {
      Store(Widen(gate[i]) * Sigmoid(Widen(gate[i])) * Widen(up[i]), result[i]);
    });
  }
};

// Replaces `joined` by its gradient, and `gradient` by the forward pass's result.
struct SwiGluBackward {
  static constexpr int kLanes = 256;
  Number type;
  int width;
  void* joined;
  void* gradient;

  template <typename T, typename Team>
  BALLAST_KERNEL void Row(const Team& team, int64_t row) const {
    T* gate = RowOf<T>(joined, row, 2 * width);
    T* up = gate + width;
    T* g = RowOf<T>(gradient, row, width);
    team.Each(width, [=](int i) {
      const float x = Widen(gate[i]);
      const float sigmoid = Sigmoid(x);
      const float through = Widen(g[i]) * sigmoid;
      Store(x * sigmoid * Widen(up[i]), g[i]);
      Store(through * Widen(up[i]) * (1 + (x * (1 - sigmoid))), gate[i]);
      Store(through * x, up[i]);
    });
  }
};

struct CrossEntropy {
  static constexpr int kLanes = 512;
  Number type;
  int width;
  // Whether to replace the logits by `factor` times their gradient.
  bool differentiates;
  float factor;
  void* logits;
  const int64_t* targets;
  float* losses;

  template <typename T, typename Team>
  BALLAST_KERNEL void Row(const Team& team, int64_t row) const {
    T* x = RowOf<T>(logits, row, width);
    const auto target = static_cast<int>(targets[row]);
    // Read before the lanes' barrier, since one of them overwrites it afterwards.
    const float wanted = Widen(x[target]);
    const float most = team.Max(width, [=](int i) { return Widen(x[i]); });
    const float sum = team.Sum(width, [=](int i) { return Exp(Widen(x[i]) - most); });
    if (team.leads()) losses[row] = logf(sum) + (most - wanted);
    if (!differentiates) return;
    const float inverse = 1 / sum;
    const float times = factor;
    team.Each(width, [=](int i) {
      Store(((Exp(Widen(x[i]) - most) * inverse) - (i == target ? 1.0F : 0.0F)) * times, x[i]);
    });
  }
};

}  // namespace ballast::fused
