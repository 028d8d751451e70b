// What a forward pass leaves for its backward pass. Autograd would return each weight's gradient
// as a new 16-bit tensor; these steps write it straight into the fp32 buffer that is reduced.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "worker/trainer/kernels/kernels.h"
#include "worker/trainer/model/model.h"

namespace ballast {

// A whole parameter. Its tensors come and go between the passes, so a step reads them when it runs.
struct Weight {
  // In the compute type; or if it is quantised, its groups.
  at::Tensor value;
  // In fp32. It holds garbage until it is `written`, which spares zeroing it.
  at::Tensor gradient;
  const Parameter* parameter = nullptr;
  // The compute type.
  at::ScalarType type = at::kFloat;
  bool written = false;

  bool trainable() const { return parameter->trainable; }
  // As in Parameter.
  double scale() const { return parameter->scale; }

  // In the compute type. Those of a quantised one are made anew for each use.
  at::Tensor Values(const Kernels& kernels) const {
    if (!value.defined() || value.scalar_type() != at::kByte) return value;
    const Shape& shape = parameter->shape;
    const at::Tensor flat = kernels.Dequantize(value, type).narrow(0, 0, parameter->elements());
    return parameter->transposed ? flat.view({shape[1], shape[0]}).t() : flat.view(shape);
  }

  // For one who is about to write the gradient: whether to add to it.
  bool NoteWrite() { return std::exchange(written, true); }
  void AddToGradient(const at::Tensor& more) {
    if (trainable()) NoteWrite() ? gradient.add_(more) : gradient.copy_(more);
  }
};

// By parameter name.
using Weights = absl::flat_hash_map<std::string, Weight*>;

// Null if there is none.
inline Weight* FindWeight(const Weights& weights, const std::string& name) {
  const auto found = weights.find(name);
  return found == weights.end() ? nullptr : found->second;
}

// Takes `x` away to be overwritten: as it is if nothing else holds it, or else a copy. Whatever
// works in place goes through this, so that no wiring of the layers can spoil a value in use.
inline at::Tensor TakeWritable(at::Tensor& x) {
  const at::Tensor taken = std::exchange(x, {});
  return taken.use_count() == 1 && taken.storage().use_count() == 1 ? taken : taken.clone();
}

// A value of the graph, during the backward pass.
struct Adjoint {
  // Summed over the layers that read the value.
  at::Tensor gradient;
  // What those layers have left undone until the value is recomputed.
  std::vector<std::function<void(const at::Tensor& value)>> deferred;

  void Accumulate(at::Tensor more) {
    gradient = gradient.defined() ? TakeWritable(more).add_(gradient) : std::move(more);
  }
  void RunDeferred(const at::Tensor& value) {
    for (const auto& work : std::exchange(deferred, {})) work(value);
  }
};

class Tape {
 public:
  // Passes the gradient of a layer's result on to one of its inputs, and to its weights.
  using Step = std::function<void(Adjoint& result, Adjoint& input)>;

  void Add(Value result, Value input, Step step) {
    entries_.push_back({.result = result, .input = input, .step = std::move(step)});
  }

  // Runs the steps, last first, freeing what each kept. Returns the gradient of the unit's input.
  at::Tensor Unwind(const Unit& unit, at::Tensor gradient) {
    std::vector<Adjoint> adjoints(unit.nodes.size());
    adjoints[unit.output].gradient = std::move(gradient);
    while (!entries_.empty()) {
      const Entry entry = std::move(entries_.back());
      entries_.pop_back();
      Adjoint& result = adjoints[entry.result];
      // The loss needs none, and a value that nothing reads has none.
      if (result.gradient.defined() || entry.result == unit.output) {
        entry.step(result, adjoints[entry.input]);
      }
      if (entries_.empty() || entries_.back().result != entry.result) result = {};
    }
    return adjoints.front().gradient;
  }

 private:
  struct Entry {
    Value result;
    Value input;
    Step step;
  };

  std::vector<Entry> entries_;
};

}  // namespace ballast
