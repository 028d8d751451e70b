// A step is a transaction: every rank applies the whole update, or none does.
// Unscaling, clipping and updating cannot be called apart, so they cannot be
// repeated or misordered.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "ballast/v1/state.pb.h"
#include "common/data/batch_order.h"
#include "worker/trainer/engine/verdict.h"
#include "worker/trainer/optim/adamw.h"

namespace ballast {

struct StepOutcome {
  // Absent if the batch was skipped. The caller fills in its times and attempt.
  std::optional<v1::Step> row;
  std::vector<v1::Event> events;
  // What this rank computed on, replays included.
  int64_t tokens = 0;
};

// Owns a rank's share of the model. All that it does is collective.
class Stepper {
 public:
  // `module` is null for a native model.
  Stepper(const Model& model, TransformersModel* module, const v1::JobSpec& spec,
          const v1::Layout& layout, Collectives& ranks, const Device& device);

  const Buckets& buckets() const { return buckets_; }
  const std::vector<StateTensor>& state() const { return optimizer_.state(); }
  void ZeroMoments() const { optimizer_.ZeroMoments(); }

  // Trains on the batch that follows `state`, and advances `state`. On an error
  // neither it nor any weight has changed. Until `before_update`, the tensors of
  // state() are only read.
  absl::StatusOr<StepOutcome> Step(const TokenFile& data, v1::TrainState& state,
                                   const std::function<void()>& before_update);

  absl::StatusOr<std::string> Prove() { return passes_.Prove(); }

  // A forward pass alone, which leaves no trace on training. The loss and the hits are all ranks'.
  absl::StatusOr<PassResult> Infer(const Batch& batch);

 private:
  // Names the rows at fault, and fails unless the batch may be skipped.
  absl::StatusOr<v1::Event> HandleDivergence(const Replays& replays, const TokenFile& data,
                                             const std::vector<int64_t>& rows,
                                             const v1::TrainState& state);
  v1::Step Update(const Replays& replays, const Batch& batch, int64_t epoch_rows,
                  v1::TrainState& state);
  // Returns the tokens that this rank computed on.
  absl::StatusOr<int64_t> Settle(Replays& replays, const Batch& batch, const v1::TrainState& state);
  PassOptions Options(int64_t micro_batch, bool widened) const;

  const Model& model_;
  const v1::JobSpec& spec_;
  Collectives& ranks_;
  const Device& device_;
  at::ScalarType type_;
  int64_t micro_batch_;
  int64_t evaluation_micro_batch_;
  int diverged_in_a_row_ = 0;
  std::unique_ptr<Kernels> kernels_;
  // For an optimizer that is offloaded.
  std::unique_ptr<Kernels> host_kernels_;
  Transfers transfers_;
  Buckets buckets_;
  AdamW optimizer_;
  Passes passes_;
};

}  // namespace ballast
