// The model, one unit at a time. It knows nothing of ranks or shards.
#pragma once

#include <optional>

#include "worker/trainer/device/device.h"
#include "worker/trainer/model/layers.h"

namespace ballast {

class Network {
 public:
  // What the units of one pass share.
  struct Input {
    MicroBatch batch;
    Angles angles;
    // What the backward pass multiplies the sum of the losses by. None for a forward pass alone,
    // without dropout.
    std::optional<double> loss_factor;
  };

  Network(const Model& model, Weights weights, const Device& device, const Kernels& kernels);

  Input Prepare(MicroBatch batch, std::optional<double> loss_factor) const;

  // Runs one unit on the output `x` of the unit before, which it leaves as it is. The last returns
  // the fp32 sum of the targets' losses; given a loss factor it needs a tape, and writes gradients
  // already. Dropout draws on the device's generator.
  at::Tensor Forward(int unit, const Input& input, const at::Tensor& x, Tape* tape) const;

  bool has_dropout() const;

 private:
  at::Tensor Embedding(const Layers& layers, const MicroBatch& batch) const;
  at::Tensor LlamaBlock(const Layers& layers, int unit, const Input& input,
                        const at::Tensor& x) const;
  at::Tensor Gpt2Block(const Layers& layers, int unit, const Input& input,
                       const at::Tensor& x) const;
  at::Tensor Head(const Layers& layers, const Input& input, const at::Tensor& x) const;
  AttentionOptions AttentionOf(int unit) const;

  const Model& model_;
  const ModelConfig& config_;
  Weights weights_;
  const Device& device_;
  const Kernels& kernels_;
  at::Tensor rope_frequencies_;
  at::Tensor trained_tokens_;
};

}  // namespace ballast
