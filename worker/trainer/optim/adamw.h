#pragma once

#include <array>
#include <vector>

#include "ballast/v1/spec.pb.h"
#include "worker/trainer/checkpoint/state_tensor.h"
#include "worker/trainer/optim/quantizer.h"
#include "worker/trainer/sharding/bucket.h"

namespace ballast {

// AdamW on one rank's shards, with fp32 or 8-bit moments. Its settings come from
// the spec and are never saved, so a resume can change them.
class AdamW {
 public:
  AdamW(const Model& model, const Buckets& buckets, v1::OptimizerSpec spec, at::Device device);

  // Applies update number `step`, from 1, with the gradients times `gradient_factor`.
  void Update(int step, double learning_rate, double gradient_factor);

  // The master weights and the moments.
  const std::vector<StateTensor>& state() const { return state_; }

 private:
  // One piece of a parameter, padded to whole blocks.
  struct Slice {
    at::Tensor weights;
    at::Tensor gradient;
    // The first and second moments: fp32 values, or codes if there are scales.
    std::array<at::Tensor, 2> moments;
    std::array<at::Tensor, 2> scales;
    bool decays = false;
  };
  struct Rates {
    at::Tensor step;
    double learning_rate = 0;
  };

  void AddSlice(const Parameter& parameter, const Bucket& bucket, const Piece& piece);
  // The slices have fp32 moments, and all decay or none does.
  void Apply(const std::vector<Slice>& slices, const Rates& rates) const;
  void ApplyQuantized(const Slice& slice, const Rates& rates) const;

  const Buckets& buckets_;
  v1::OptimizerSpec spec_;
  at::Device device_;
  std::array<Quantizer, 2> quantizers_;
  std::vector<Slice> decaying_;
  std::vector<Slice> undecaying_;
  std::vector<Slice> quantized_;
  std::vector<StateTensor> state_;
};

}  // namespace ballast
