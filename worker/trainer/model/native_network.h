// A native family's graph, run by Ballast's own layers.
#pragma once

#include "worker/trainer/model/layers.h"
#include "worker/trainer/model/network.h"

namespace ballast {

class NativeNetwork final : public Network {
 public:
  NativeNetwork(const Model& model, Weights weights, const Device& device, const Kernels& kernels);

  void Forward(const MicroBatch& batch, const PassSettings& settings, UnitHooks& hooks) override;
  void Backward(const Routing& routing, UnitHooks& hooks) override;

 private:
  PassInput Prepare(MicroBatch batch, const PassSettings& settings) const;
  bool Recomputes(int unit) const { return recomputes_ && unit > 0 && unit < model_.head_unit(); }
  // Leaves `x`, the output of the unit before, as it is.
  at::Tensor Run(int unit, const at::Tensor& x, Tape* tape, UnitHooks& hooks) const;

  const Model& model_;
  Weights weights_;
  const Device& device_;
  const Kernels& kernels_;
  // For each of Model::ropes: its frequencies, and those for long rows.
  std::vector<std::pair<at::Tensor, at::Tensor>> frequencies_;
  at::Tensor trained_tokens_;
  bool has_dropout_;

  // From Forward to Backward. A unit that is recomputed has no tape until then.
  PassInput pass_;
  bool recomputes_ = false;
  std::vector<Tape> tapes_;
};

}  // namespace ballast
