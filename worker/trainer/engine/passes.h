// Drives the units through forward and backward passes. While one computes, the next one's weights
// are gathered and the last one's gradient is reduced. It changes gradients only, never weights.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "worker/trainer/device/device.h"
#include "worker/trainer/engine/block_inputs.h"
#include "worker/trainer/model/network.h"
#include "worker/trainer/sharding/bucket.h"

namespace ballast {

// Rows that all ranks work on together.
struct Batch {
  std::vector<TokenFile::Extent> rows;
  int64_t targets = 0;
  int64_t tokens = 0;
  // By a place in `rows`. A rank reads only its own.
  std::function<absl::StatusOr<TokenFile::Row>(int64_t)> read;

  static absl::StatusOr<Batch> Locate(const TokenFile& file, const std::vector<int64_t>& rows);
  // Each row's one target is the token that would follow it.
  static Batch ToContinue(std::vector<std::vector<int32_t>> rows);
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
  // Of a forward pass alone: the likeliest token at each target, and how many are the target.
  std::vector<int32_t> predictions;
  int64_t hits = 0;
};

class Passes final : UnitHooks {
 public:
  // `module` is null for a native model.
  Passes(const Model& model, TransformersModel* module, Buckets& buckets, const v1::Layout& layout,
         Collectives& ranks, const Device& device, const Kernels& kernels,
         const Transfers& transfers);

  // Collective. With a loss scale, leaves the batch's gradients in the buckets'
  // shards. A rank with no rows takes part in every collective all the same.
  // Unless there are routers to balance, training waits for the device once, at its end.
  absl::StatusOr<PassResult> Run(const Batch& batch, const PassOptions& options);
  // Collective. As Network::Prove.
  absl::StatusOr<std::string> Prove();

 private:
  struct Pass {
    PassSettings settings;
    uint64_t dropout_seed = 0;
    int64_t index = 0;
    bool is_last = true;
    // The last unit that each direction has reached.
    int up = -1;
    int down = 0;
    std::vector<at::Tensor> predictions = {};
  };

  void ForwardTo(int unit) override;
  void BackwardTo(int unit) override;
  void SeedDropout(int unit, int64_t part) override;
  void KeepInput(int unit, const at::Tensor& input) override { inputs_.Keep(unit, input); }
  at::Tensor TakeInput(int unit) override { return inputs_.Take(unit); }
  void NoteOutput(int unit, const at::Tensor& output) override;
  void NoteLogits(const at::Tensor& logits) override {
    pass_.predictions.push_back(logits.argmax(1));
  }

  void Forward(const MicroBatch& batch);
  void FinishForward();
  void FinishBackward();
  // Collective.
  void SumOverRanks(std::vector<double>& counts);
  // Waits for the weights of `unit`, and sends for those of `next`, if it has a value.
  void Gather(int unit, std::optional<int> next);
  // Shared weights stay, unless the pass `is_over`.
  void Release(int unit, bool is_over = false);
  void OpenGradients(int unit);
  void StartReduce(int unit);
  void FinishReduce();

  const Model& model_;
  Buckets& buckets_;
  Collectives& ranks_;
  const Device& device_;
  const Kernels& kernels_;
  std::unique_ptr<Network> network_;
  bool recompute_;
  BlockInputs inputs_;
  // By unit.
  std::vector<std::vector<Bucket*>> used_;
  Pass pass_;
  Bucket* reducing_ = nullptr;
  // In fp64, on the device: the sum of each unit's output, and then of the gradients' squares.
  at::Tensor sums_;
};

}  // namespace ballast
