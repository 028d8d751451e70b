// The model on a device, one unit at a time. It knows nothing of ranks or shards.
#pragma once

#include <optional>

#include "worker/trainer/device/device.h"
#include "worker/trainer/model/layers.h"

namespace ballast {

class Network {
 public:
  Network(const Model& model, Weights weights, const Device& device, const Kernels& kernels);

  PassInput Prepare(MicroBatch batch, std::optional<double> loss_factor) const;

  // Runs one unit on the output `x` of the unit before, which it leaves as it is. The last returns
  // the fp32 sum of the targets' losses; given a loss factor it needs a tape, and writes gradients
  // already. Dropout draws on the device's generator.
  at::Tensor Forward(int unit, const PassInput& input, const at::Tensor& x, Tape* tape) const;

  bool has_dropout() const { return has_dropout_; }

 private:
  const Model& model_;
  Weights weights_;
  const Device& device_;
  const Kernels& kernels_;
  // For each of Model::ropes: its frequencies, and those for long rows.
  std::vector<std::pair<at::Tensor, at::Tensor>> frequencies_;
  at::Tensor trained_tokens_;
  bool has_dropout_;
};

}  // namespace ballast
