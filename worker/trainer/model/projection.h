#pragma once

#include <string>
#include <vector>

#include "worker/trainer/kernels/kernels.h"
#include "worker/trainer/model/model.h"
#include "worker/trainer/model/tape.h"

namespace ballast {

// Linear layers that share an input, with their biases and adapters. Their results lie side by
// side, and take one product if their weights lie end to end.
class Projection {
 public:
  Projection(const Model& model, const Weights& weights, const Kernels& kernels,
             const std::vector<std::string>& modules);

  at::Tensor Forward(const at::Tensor& x, bool drops);
  // Writes the weights' gradients, and returns that of `x`.
  at::Tensor Backward(const at::Tensor& gradient) const;

 private:
  struct Layer {
    Weight* weight = nullptr;
    // These may be null.
    Weight* bias = nullptr;
    Weight* down = nullptr;
    Weight* up = nullptr;
    // Its columns of the result.
    int64_t begin = 0;
    int64_t width = 0;
    // What the adapter saw, the dropout behind that, and its narrow result.
    at::Tensor input;
    at::Tensor mask;
    at::Tensor narrow;

    at::Tensor Columns(const at::Tensor& all) const { return all.narrow(1, begin, width); }
  };

  // The layers' values or gradients as [out, in]: one matrix for all, or else one for each.
  std::vector<at::Tensor> Matrices(at::Tensor Weight::* part) const;
  void AdapterBackward(const Layer& layer, const at::Tensor& gradient, const at::Tensor& sum) const;

  const Model& model_;
  const Kernels& kernels_;
  std::vector<Layer> layers_;
  // Kept only if the weights are trained.
  at::Tensor x_;
};

}  // namespace ballast
