// Drives the units through forward and backward passes: gather, compute, free.
// It changes gradients only, never weights.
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
  // Padding included.
  int64_t tokens = 0;
};

class Passes {
 public:
  Passes(const Model& model, Buckets& buckets, const v1::Layout& layout, const Collectives& ranks,
         const Device& device);

  // Collective. With a loss scale, leaves the batch's gradients in the buckets'
  // shards. A rank with no rows takes part in every collective all the same.
  absl::StatusOr<PassResult> Run(const Batch& batch, const PassOptions& options);

 private:
  // What one unit's backward pass needs of its forward pass.
  struct Link {
    at::Tensor input;
    at::Tensor output;
  };
  struct Pass {
    const PassOptions& options;
    MicroBatch batch;
    int64_t index = 0;
    std::vector<Link> links;
  };

  // Adds the sum of each unit's output to `sums`.
  void Forward(Pass& pass, const at::Tensor& sums);
  void Backward(Pass& pass, double loss_factor);
  at::Tensor Compute(const Pass& pass, int unit, const at::Tensor& input);
  // Returns the gradient of the unit's input.
  at::Tensor Differentiate(int unit, Link link, const at::Tensor& output_gradient);
  void Gather(int unit, at::ScalarType type);
  void Release(int unit);
  // A frozen embedding has no backward pass.
  int first_trained_unit() const { return model_.lora ? 1 : 0; }
  bool Recomputes(int unit) const { return recompute_ && unit > 0 && unit < model_.head_unit(); }

  const Model& model_;
  Buckets& buckets_;
  const Collectives& ranks_;
  const Device& device_;
  Network network_;
  // `optimizer` sharding: gather and reduce once a step, not once a pass.
  bool resident_;
  bool recompute_;
  // By unit.
  std::vector<std::vector<Bucket*>> used_;
};

}  // namespace ballast
