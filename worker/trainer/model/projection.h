#pragma once

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "worker/trainer/kernels/kernels.h"
#include "worker/trainer/model/model.h"
#include "worker/trainer/model/tape.h"

namespace ballast {

// Linear layers that share an input, with their biases and adapters. Their results lie side by
// side, and take one matmul if their weights lie end to end.
class Projection {
 public:
  Projection(const Model& model, const Weights& weights, const Kernels& kernels,
             const op::Linear& linear);

  at::Tensor Forward(const at::Tensor& x, bool drops);
  // Returns the gradient of `x`.
  at::Tensor Backward(const at::Tensor& gradient);
  // After Backward. `x` may be undefined unless it NeedsInput.
  void WriteGradients(const at::Tensor& gradient, const at::Tensor& x) const;
  bool NeedsInput() const;

 private:
  struct Layer {
    Weight* weight = nullptr;
    // These may be null: the bias in all layers or in none.
    Weight* bias = nullptr;
    Weight* down = nullptr;
    Weight* up = nullptr;
    // Its columns of the result.
    int64_t begin = 0;
    int64_t width = 0;
    // With dropout, what the adapter saw and the mask behind that.
    at::Tensor dropped;
    at::Tensor mask;
    // The adapter's narrow result, and its gradient.
    at::Tensor narrow;
    at::Tensor of_narrow;

    at::Tensor Columns(const at::Tensor& all) const { return all.narrow(1, begin, width); }
    at::Tensor Seen(const at::Tensor& x) const { return dropped.defined() ? dropped : x; }
  };

  // The values or gradients of the layers' weights, as [out, in], or of their biases: one tensor
  // for all if they lie end to end, or else one for each.
  std::vector<at::Tensor> Joined(Weight* Layer::* which, at::Tensor Weight::* part) const;
  // The weights' values, as Joined has them; but if they are quantised, only one exists at a time.
  void EachMatrix(absl::FunctionRef<void(size_t index, const at::Tensor& matrix)> use) const;
  // Those of `all` that belong to Joined's tensor number `index`.
  at::Tensor Columns(const at::Tensor& all, size_t index, const at::Tensor& joined) const {
    return all.narrow(1, layers_[index].begin, joined.size(0));
  }
  // Whether to add to their gradients.
  bool NoteWrite(Weight* Layer::* which) const;

  const Model& model_;
  const Kernels& kernels_;
  bool transposed_;
  std::vector<Layer> layers_;
};

}  // namespace ballast
