// The fused kernel of a 4-bit base. Its row is one group of format/nf4.h.
#pragma once

#include "worker/trainer/format/nf4.h"
#include "worker/trainer/kernels/fused/numbers.h"

namespace ballast::fused {

struct Dequantize {
  static constexpr int kLanes = 256;
  // A lane's share at a time: four bytes of codes in, and one wide store out.
  static constexpr int kRun = 8;

  Number type;
  int group_bytes;
  const uint8_t* groups;
  const float* levels;
  // The values of the scales' codes.
  const float* book;
  void* out;

  // Leaves each block's scale in the scratch, less what it returns. That is added apart, since
  // bitsandbytes rounds the product, and a compiler would fuse the two.
  template <typename Team>
  BALLAST_KERNEL float OpenScales(const Team& team, int64_t row) const {
    const uint8_t* codes = groups + (row * group_bytes) + nf4::kCodeBytes;
    float* scales = team.scratch;
    if (group_bytes == nf4::kSingleGroupBytes) {
      team.Each(nf4::kGroupBlocks,
                [=](int i) { scales[i] = reinterpret_cast<const float*>(codes)[i]; });
      return 0;
    }
    const auto* tail = reinterpret_cast<const float*>(codes + nf4::kGroupBlocks);
    const float* values = book;
    const float factor = tail[0];
    team.Each(nf4::kGroupBlocks, [=](int i) { scales[i] = values[codes[i]] * factor; });
    return tail[1];
  }

  template <typename T, typename Team>
  BALLAST_KERNEL void Row(const Team& team, int64_t row) const {
    struct alignas(16) Run {
      T values[kRun];
    };
    const float offset = OpenScales(team, row);
    const float* scales = team.scratch;
    // In a GPU's shared memory each has a bank of its own, so lanes never wait for each other.
    float* near = team.scratch + nf4::kGroupBlocks;
    const float* far = levels;
    team.Each(nf4::kLevels, [=](int i) { near[i] = far[i]; });
    team.Sync();
    const auto* words = reinterpret_cast<const uint32_t*>(groups + (row * group_bytes));
    Run* runs = static_cast<Run*>(out) + (row * (nf4::kGroupValues / kRun));
    team.Each(nf4::kGroupValues / kRun, [=](int i) {
      const uint32_t word = words[i];
      const float scale = scales[i / (nf4::kBlockValues / kRun)] + offset;
      Run run;
#pragma unroll
      for (int k = 0; k < kRun; ++k)
        Store(near[(word >> (4 * (k ^ 1))) & 15] * scale, run.values[k]);
      runs[i] = run;
    });
  }
};

}  // namespace ballast::fused
