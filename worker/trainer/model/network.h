// The engine's one interface to a model on a device. A network knows nothing of ranks or shards.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "worker/trainer/data/micro_batch.h"
#include "worker/trainer/device/device.h"
#include "worker/trainer/kernels/kernels.h"
#include "worker/trainer/model/model.h"
#include "worker/trainer/model/tape.h"

namespace ballast {

struct PassSettings {
  at::ScalarType type = at::kFloat;
  bool drops = false;
  // What the backward pass multiplies the sum of the losses by. None for a forward pass alone.
  std::optional<double> loss_factor = {};
  bool recomputes = false;
  // The most tokens that an MLP runs on at a time.
  int64_t mlp_chunk = INT64_MAX;
};

// What the engine does as a pass reaches each unit. A pass goes up through the units and then down.
// The collectives of those that it leaves out are entered all the same, so ranks stay in step.
class UnitHooks {
 public:
  virtual ~UnitHooks() = default;

  // These give the unit's weights their values, and take them from the units that have been passed.
  // From the head on, its gradients may be written too.
  virtual void ForwardTo(int unit) = 0;
  virtual void BackwardTo(int unit) = 0;
  // So that a recomputation, a replay and a resume all drop the same values. A unit begins with
  // part 0, and each chunk of an MLP is another.
  virtual void SeedDropout(int unit, int64_t part) = 0;
  // For a block that is recomputed. Meanwhile its input rests where the layout has it.
  virtual void KeepInput(int unit, const at::Tensor& input) = 0;
  virtual at::Tensor TakeInput(int unit) = 0;
  // The head's is the sum of the losses.
  virtual void NoteOutput(int unit, const at::Tensor& output) = 0;
  // In a forward pass alone: those of each chunk of the targets, in order.
  virtual void NoteLogits(const at::Tensor& logits) = 0;
};

// Over a whole batch, for the routers' auxiliary loss.
struct Routing {
  // The tokens sent to each expert, over all layers; and then how many tokens those layers routed.
  std::vector<double> counts;
  int64_t targets = 0;
};

class Network {
 public:
  // Runs one pass of the engine's around two calls, of which the second may be empty.
  using Rehearsal = std::function<void(const std::function<void(UnitHooks&)>& forward,
                                       const std::function<void(UnitHooks&)>& backward)>;
  using Vote = std::function<bool(bool mine)>;

  virtual ~Network() = default;

  // With a loss factor it writes the head's gradients, and Backward must follow.
  virtual void Forward(const MicroBatch& batch, const PassSettings& settings, UnitHooks& hooks) = 0;
  virtual void Backward(const Routing& routing, UnitHooks& hooks) = 0;
  // Adds those of the last Forward to Routing::counts.
  virtual void CountRoutes(std::vector<double>& /*counts*/) {}

  // Collective. Holds the network to the plain model on a sample, and returns how rows may lie, as
  // Layout.rows has it. `all_agree` says whether every rank has given true.
  virtual absl::StatusOr<std::string> Prove(const Rehearsal& /*rehearse*/,
                                            const Vote& /*all_agree*/) {
    return "";
  }
};

// What only transformers can do for the model of a job on that engine.
class TransformersModel {
 public:
  // Gives the whole of the tensor with that name, in the type to be written.
  using Reader = std::function<absl::StatusOr<at::Tensor>(const std::string& name)>;

  virtual ~TransformersModel() = default;

  // The value at step 0 of a parameter that no file holds as it is.
  virtual at::Tensor InitialValue(const Parameter& parameter) = 0;
  virtual std::unique_ptr<Network> MakeNetwork(const Weights& weights, const v1::Layout& layout,
                                               const Device& device, const Kernels& kernels) = 0;
  // Writes these parameters under their files' names, and the files' other tensors as they are.
  virtual absl::Status Export(const Path& folder, const std::vector<std::string>& names,
                              const Reader& read) = 0;
};

// Empty in the program that has no Python.
using OpenTransformers = std::function<std::unique_ptr<TransformersModel>(
    const Model&, const v1::JobSpec&, const v1::ModelSource&)>;

}  // namespace ballast
