// The forward pass, one unit at a time. It knows nothing of ranks or shards.
#pragma once

#include <string>

#include "absl/container/flat_hash_map.h"
#include "worker/trainer/data/micro_batch.h"
#include "worker/trainer/model/model.h"

namespace ballast {

// By parameter name, all in the compute type.
using Weights = absl::flat_hash_map<std::string, at::Tensor>;

class Network {
 public:
  Network(const Model& model, at::Device device);

  // Runs one unit on the output `x` of the unit before. The last returns the
  // fp32 sum of the targets' losses. Dropout draws on the device's generator.
  at::Tensor Forward(int unit, const Weights& weights, const MicroBatch& batch, const at::Tensor& x,
                     bool training) const;

  bool has_dropout() const;

 private:
  const Model& model_;
  at::Tensor rope_frequencies_;
};

}  // namespace ballast
