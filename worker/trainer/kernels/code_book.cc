#include "worker/trainer/kernels/code_book.h"

#include <algorithm>
#include <cmath>

namespace ballast {

std::vector<float> CodeBook(bool is_signed) {
  constexpr int kDecades = 7;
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

}  // namespace ballast
