#include "worker/trainer/kernels/code_book.h"

#include <algorithm>
#include <cmath>

namespace ballast {
namespace {

constexpr int kDecades = 7;

}  // namespace

std::vector<float> CodeBook(bool is_signed) {
  std::vector<float> book = {0, 1};
  for (int decade = 0; decade < kDecades; ++decade) {
    const int bins = (is_signed ? 1 : 2) << decade;
    for (int bin = 0; bin < bins; ++bin) {
      const double midpoint = 0.1 + (0.9 * (bin + 0.5) / bins);
      book.push_back(static_cast<float>(midpoint * std::pow(10, decade - (kDecades - 1))));
      if (is_signed) book.push_back(-book.back());
    }
  }
  std::ranges::sort(book);
  return book;
}

std::vector<float> Nf4Levels() {
  return {-1,
          -0.6961928009986877,
          -0.5250730514526367,
          -0.39491748809814453,
          -0.28444138169288635,
          -0.18477343022823334,
          -0.09105003625154495,
          0,
          0.07958029955625534,
          0.16093020141124725,
          0.24611230194568634,
          0.33791524171829224,
          0.44070982933044434,
          0.5626170039176941,
          0.7229568362236023,
          1};
}

std::vector<float> Nf4ScaleBook() {
  std::vector<float> book = {0, 1};
  for (int decade = 0; decade < kDecades; ++decade) {
    const int bins = 1 << decade;
    const float step = (1 - 0.1F) / static_cast<float>(bins);
    // As torch.linspace, from the nearer end.
    const auto edge = [&](int index) {
      return index < (bins + 1) / 2 ? std::fma(step, static_cast<float>(index), 0.1F)
                                    : std::fma(step, static_cast<float>(index - bins), 1.0F);
    };
    const auto power = static_cast<float>(std::pow(10, decade - (kDecades - 1)));
    for (int bin = 0; bin < bins; ++bin) {
      book.push_back(power * ((edge(bin) + edge(bin + 1)) / 2));
      book.push_back(-book.back());
    }
  }
  std::ranges::sort(book);
  return book;
}

}  // namespace ballast
