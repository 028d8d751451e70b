#include "worker/trainer/kernels/quantizer.h"

#include <algorithm>

#include "worker/trainer/kernels/choices.h"
#include "worker/trainer/kernels/code_book.h"

namespace ballast {

Quantizer::Quantizer(bool is_signed, at::Device device) {
  const std::vector<float> book = CodeBook(is_signed);
  std::vector<float> borders;
  for (size_t i = 1; i < book.size(); ++i) borders.push_back((book[i - 1] + book[i]) / 2);
  // A second moment that rounded to 0 under a first that did not would divide by epsilon alone.
  if (!is_signed) borders.front() = 0;
  book_ = at::tensor(book, at::kFloat).to(device);
  borders_ = at::tensor(borders, at::kFloat).to(device);
  zero_code_ = static_cast<uint8_t>(std::ranges::find(book, 0.0F) - book.begin());
}

at::Tensor Quantizer::Decode(const at::Tensor& codes, const at::Tensor& scales) const {
  return book_.index_select(0, codes.to(at::kInt))
      .view({-1, kBlock})
      .mul_(scales.unsqueeze(1))
      .flatten();
}

void Quantizer::Encode(const at::Tensor& values, const at::Tensor& codes,
                       const at::Tensor& scales) const {
  const at::Tensor blocks = values.view({-1, kBlock});
  scales.copy_(blocks.abs().amax(1));
  const at::Tensor fractions =
      (blocks / scales.unsqueeze(1)).nan_to_num_(0);  // 0/0 in empty blocks.
  codes.copy_(at::bucketize(fractions.flatten(), borders_, /*out_int32=*/true));
}

}  // namespace ballast
