#pragma once

#include <vector>

#include "ballast/v1/spec.pb.h"
#include "worker/trainer/checkpoint/state_tensor.h"
#include "worker/trainer/sharding/bucket.h"

namespace ballast {

// AdamW on one rank's shards, with fp32 or 8-bit moments. Its settings come from
// the spec and are never saved, so a resume can change them.
class AdamW {
 public:
  // The kernels are those of the place where the masters rest.
  AdamW(const Model& model, Buckets& buckets, v1::OptimizerSpec spec, const Kernels& kernels);

  // The moments are garbage until this, or until they are loaded.
  void ZeroMoments() const;
  // Applies update number `step`, from 1, with the gradients times `gradient_factor`.
  void Update(int step, double learning_rate, double gradient_factor);

  // The master weights and the moments. Those that are no views may be moved with set_data.
  const std::vector<StateTensor>& state() const { return state_; }

 private:
  void AddSlice(const Parameter& parameter, const Bucket& bucket, size_t index);
  int64_t Zero(const UpdateSlice& slice, int moment) const;

  Buckets& buckets_;
  v1::OptimizerSpec spec_;
  const Kernels& kernels_;
  std::vector<UpdateSlice> slices_;
  std::vector<StateTensor> state_;
};

}  // namespace ballast
