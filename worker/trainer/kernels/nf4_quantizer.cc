#include "worker/trainer/kernels/nf4_quantizer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "common/base/parallel.h"
#include "common/base/units.h"
#include "worker/trainer/format/nf4.h"
#include "worker/trainer/kernels/code_book.h"

namespace ballast {
namespace {

using nf4::kBlockValues;

std::vector<float> Midpoints(const std::vector<float>& book) {
  std::vector<float> borders(book.size() - 1);
  for (size_t i = 0; i < borders.size(); ++i) borders[i] = (book[i] + book[i + 1]) / 2;
  return borders;
}

// By their bits, so that a NaN wins.
float LargestMagnitude(std::span<const float> values) {
  int32_t largest = 0;
  for (const float value : values) {
    largest = std::max(largest, std::bit_cast<int32_t>(value) & INT32_MAX);
  }
  return std::bit_cast<float>(largest);
}

// Returns its scale.
float QuantizeBlock(std::span<const float> values, uint8_t* codes) {
  static const std::vector<float> kBorders = Midpoints(Nf4Levels());
  const float largest = LargestMagnitude(values);
  const float divisor = std::max(largest, 1e-38F);
  std::array<float, kBlockValues> fractions{};
  // A matrix's last block, if it is short, is rounded in another way.
  const bool whole = values.size() == kBlockValues;
  if (whole) {
    for (int i = 0; i < kBlockValues; ++i) fractions[i] = values[i] * (1 / divisor);
  } else {
    for (size_t i = 0; i < values.size(); ++i) fractions[i] = values[i] / divisor;
  }
  std::array<int32_t, kBlockValues> below{};
  for (const float border : kBorders) {
    for (int i = 0; i < kBlockValues; ++i) below[i] += border < fractions[i] ? 1 : 0;
  }
  for (size_t i = 0; i < kBlockValues / 2; ++i) codes[i] = (below[2 * i] << 4) | below[(2 * i) + 1];
  return whole ? largest : divisor;
}

// Likewise, for a group's scales less their matrix's mean.
float QuantizeScales(std::span<const float> scales, uint8_t* codes) {
  static const std::vector<float> kBorders = Midpoints(Nf4ScaleBook());
  // bitsandbytes looks a code up in a table with so many steps.
  constexpr float kSteps = 65535;
  const float largest = LargestMagnitude(scales);
  const float inverse = largest > 0 ? 1 / largest : 0;
  for (const float scale : scales) {
    const float fraction = std::clamp(scale * inverse, -1.0F, 1.0F);
    const float step = std::floor(((fraction + 1) * 0.5F * kSteps) + 0.5F);
    *codes++ = std::ranges::lower_bound(kBorders, -1 + (2 * step / kSteps)) - kBorders.begin();
  }
  return largest;
}

// The order of the sum depends on the threads.
float MeanOnOneThread(const at::Tensor& values) {
  const int threads = at::get_num_threads();
  at::set_num_threads(1);
  const auto mean = values.mean().item<float>();
  at::set_num_threads(threads);
  return mean;
}

// Calls `quantize` for each run of `size` values, and keeps what it returns in `scales`.
template <typename Quantize>
void EachRun(const at::Tensor& values, size_t size, float* scales, const Quantize& quantize) {
  const std::span all(values.data_ptr<float>(), values.numel());
  for (size_t begin = 0; begin < all.size(); begin += size) {
    *scales++ = quantize(all.subspan(begin, std::min(size, all.size() - begin)), begin);
  }
}

}  // namespace

Nf4Parts QuantizeNf4(const at::Tensor& values) {
  const int64_t blocks = CeilDiv(values.numel(), kBlockValues);
  const at::Tensor scales = at::empty({blocks});
  Nf4Parts parts{.codes = at::empty({blocks * kBlockValues / 2}, at::kByte),
                 .scales = at::empty({blocks}, at::kByte),
                 .nested_scales = at::empty({CeilDiv(blocks, nf4::kGroupBlocks)})};
  // Short enough that LibTorch widens it on the calling thread.
  const auto quantize_group = [&](const at::Tensor& group) {
    const int64_t first = group.storage_offset() - values.storage_offset();
    uint8_t* codes = parts.codes.data_ptr<uint8_t>() + (first / 2);
    EachRun(group.to(at::kFloat), kBlockValues, scales.data_ptr<float>() + (first / kBlockValues),
            [&](auto block, size_t begin) { return QuantizeBlock(block, codes + (begin / 2)); });
    return absl::OkStatus();
  };
  InParallel(values.split(nf4::kGroupValues), quantize_group, at::get_num_threads()).IgnoreError();
  parts.offset = MeanOnOneThread(scales);
  EachRun(scales.sub_(parts.offset), nf4::kGroupBlocks, parts.nested_scales.data_ptr<float>(),
          [&](auto group, size_t begin) {
            return QuantizeScales(group, parts.scales.data_ptr<uint8_t>() + begin);
          });
  return parts;
}

at::Tensor Nf4Groups(const Nf4Parts& parts) {
  const int64_t groups = CeilDiv(parts.scales.numel(), nf4::kGroupBlocks);
  const auto by_group = [&](const at::Tensor& flat, int64_t each) {
    const int64_t lacking = (groups * each) - flat.numel();
    return (lacking > 0 ? at::constant_pad_nd(flat, {0, lacking}) : flat)
        .view({groups, each})
        .view(at::kByte);
  };
  std::vector<at::Tensor> columns = {by_group(parts.codes, nf4::kCodeBytes),
                                     by_group(parts.scales, nf4::kGroupBlocks)};
  if (parts.nested_scales.defined()) {
    columns.push_back(by_group(parts.nested_scales, 1));
    columns.push_back(by_group(at::full({groups}, parts.offset), 1));
  }
  return at::cat(columns, 1);
}

}  // namespace ballast
