// What a forward pass leaves for its backward pass. Autograd would return each weight's gradient
// as a new 16-bit tensor; these steps write it straight into the fp32 buffer that is reduced.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "worker/trainer/torch.h"

namespace ballast {

// A whole parameter. Its tensors come and go between the passes, so a step reads them when it runs.
struct Weight {
  // In the compute type.
  at::Tensor value;
  // In fp32. It holds garbage until it is `written`, which spares zeroing it.
  at::Tensor gradient;
  bool trainable = false;
  bool written = false;

  // For one who is about to write the gradient: whether to add to it.
  bool NoteWrite() { return std::exchange(written, true); }
  void AddToGradient(const at::Tensor& more) {
    if (trainable) NoteWrite() ? gradient.add_(more) : gradient.copy_(more);
  }
};

// By parameter name.
using Weights = absl::flat_hash_map<std::string, Weight*>;

// Null if there is none.
inline Weight* FindWeight(const Weights& weights, const std::string& name) {
  const auto found = weights.find(name);
  return found == weights.end() ? nullptr : found->second;
}

// A unit is a chain of layers beside the residual stream, which forks off at each norm.
struct Flow {
  // Of the last layer's result; a step replaces it by that of the layer's input.
  at::Tensor gradient;
  at::Tensor stream;
  // What the later layer has left undone, for want of an input that it did not keep.
  std::function<void(const at::Tensor& input)> unfinished = {};

  // For a step that has computed its layer's result again.
  void Finish(const at::Tensor& result) {
    if (unfinished) std::exchange(unfinished, {})(result);
  }
};

class Tape {
 public:
  // A step that `recomputes` calls Flow::Finish, so the next layer need not keep its input.
  void Add(std::function<void(Flow&)> step, bool recomputes) {
    steps_.push_back(std::move(step));
    last_recomputes_ = recomputes;
  }
  bool last_recomputes() const { return last_recomputes_; }

  // Runs the steps, last first, freeing what each kept. Returns the gradient of the unit's input.
  at::Tensor Unwind(at::Tensor gradient) {
    Flow flow{.gradient = gradient, .stream = std::move(gradient)};
    for (; !steps_.empty(); steps_.pop_back()) steps_.back()(flow);
    return flow.gradient;
  }

 private:
  std::vector<std::function<void(Flow&)>> steps_;
  bool last_recomputes_ = false;
};

}  // namespace ballast
