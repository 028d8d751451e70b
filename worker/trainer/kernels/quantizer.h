#pragma once

#include "worker/trainer/base/torch.h"

namespace ballast {

// Blockwise 8-bit codes: each block of kBlock values keeps its largest magnitude
// in fp32, and each value the nearest entry of the code book. Tensors are
// one-dimensional, and whole blocks long.
class Quantizer {
 public:
  Quantizer(bool is_signed, at::Device device);

  uint8_t zero_code() const { return zero_code_; }
  const at::Tensor& book() const { return book_; }
  const at::Tensor& borders() const { return borders_; }

  at::Tensor Decode(const at::Tensor& codes, const at::Tensor& scales) const;
  // Writes `codes` and `scales`.
  void Encode(const at::Tensor& values, const at::Tensor& codes, const at::Tensor& scales) const;

 private:
  at::Tensor book_;
  // The points between neighbouring entries.
  at::Tensor borders_;
  uint8_t zero_code_ = 0;
};

}  // namespace ballast
