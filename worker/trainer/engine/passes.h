// Drives the units through forward and backward passes. While one computes, the next one's weights
// are gathered and the last one's gradient is reduced. It changes gradients only, never weights.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "worker/trainer/device/device.h"
#include "worker/trainer/model/network.h"
#include "worker/trainer/sharding/bucket.h"

namespace ballast {

// Rows that all ranks work on together.
struct Batch {
  const TokenFile* file = nullptr;
  std::vector<TokenFile::Extent> rows;
  int64_t targets = 0;

  static absl::StatusOr<Batch> Locate(const TokenFile& file, const std::vector<int64_t>& rows);
};

struct PassOptions {
  at::ScalarType type = at::kFloat;
  int64_t micro_batch = 1;
  // What the backward pass multiplies the mean loss by. None for a forward
  // pass alone, without dropout.
  std::optional<double> loss_scale;
  uint64_t dropout_seed = 0;
};

// What this rank saw.
struct PassResult {
  double loss_sum = 0;
  // The first unit whose output was not finite.
  std::optional<int> bad_unit;
  // Of this rank's shards of the gradients, still scaled.
  double gradient_squares = 0;
  int64_t tokens = 0;
};

class Passes {
 public:
  Passes(const Model& model, Buckets& buckets, const v1::Layout& layout, const Collectives& ranks,
         const Device& device, const Kernels& kernels);

  // Collective. With a loss scale, leaves the batch's gradients in the buckets'
  // shards. A rank with no rows takes part in every collective all the same.
  // It waits for the device once, at its end.
  absl::StatusOr<PassResult> Run(const Batch& batch, const PassOptions& options);

 private:
  struct Pass {
    const PassOptions& options;
    PassInput input;
    int64_t index = 0;
    bool is_last = false;
    // By unit. One that is recomputed keeps its input, and the others their tape.
    std::vector<at::Tensor> inputs;
    std::vector<Tape> tapes;
  };

  void Forward(Pass& pass);
  void Backward(Pass& pass);
  at::Tensor Compute(const Pass& pass, int unit, const at::Tensor& input, Tape* tape);
  // Waits for the weights of `unit`, and sends for those of `next`, if it has a value.
  void Gather(int unit, std::optional<int> next, at::ScalarType type);
  void Release(int unit);
  void OpenGradients(int unit);
  void StartReduce(const Pass& pass, int unit);
  void FinishReduce(const Pass& pass);
  // A frozen embedding has no backward pass.
  int first_trained_unit() const {
    return std::ranges::any_of(used_[0],
                               [](const Bucket* each) { return each->layout().trainable; })
               ? 0
               : 1;
  }
  bool Recomputes(int unit) const { return recompute_ && unit > 0 && unit < model_.head_unit(); }

  const Model& model_;
  Buckets& buckets_;
  const Collectives& ranks_;
  const Device& device_;
  const Kernels& kernels_;
  Network network_;
  bool recompute_;
  // By unit.
  std::vector<std::vector<Bucket*>> used_;
  Bucket* reducing_ = nullptr;
  // In fp64, on the device: the sum of each unit's output, and then of the gradients' squares.
  at::Tensor sums_;
};

}  // namespace ballast
