#include "worker/trainer/model/native_network.h"

namespace ballast {
namespace {

bool HasDropout(const Model& model) {
  for (const Unit& unit : model.graph) {
    for (const Node& node : unit.nodes) {
      const auto* attention = std::get_if<op::Attention>(&node.op);
      if (attention != nullptr && attention->dropout > 0) return true;
      if (std::holds_alternative<op::Dropout>(node.op)) return true;
    }
  }
  return model.lora && model.lora->dropout > 0;
}

}  // namespace

NativeNetwork::NativeNetwork(const Model& model, Weights weights, const Device& device,
                             const Kernels& kernels)
    : model_(model),
      weights_(std::move(weights)),
      device_(device),
      kernels_(kernels),
      has_dropout_(HasDropout(model)),
      tapes_(model.units()) {
  for (const Rope& rope : model.ropes) {
    frequencies_.emplace_back(at::tensor(rope.frequencies, at::kFloat).to(device.get()),
                              at::tensor(rope.long_frequencies, at::kFloat).to(device.get()));
  }
  if (model.lora) trained_tokens_ = at::tensor(model.lora->tokens, at::kLong).to(device.get());
  for (const char* leaf : {".weight", kTokenRows}) {
    Weight* shared = model.config.tied ? FindWeight(weights_, model.UnitName(0) + leaf) : nullptr;
    if (shared != nullptr) weights_[absl::StrCat(kHead, leaf)] = shared;
  }
}

PassInput NativeNetwork::Prepare(MicroBatch batch, const PassSettings& settings) const {
  PassInput input{.batch = std::move(batch),
                  .angles = {},
                  .loss_factor = settings.loss_factor,
                  .mlp_chunk = settings.mlp_chunk};
  for (size_t i = 0; const Rope& rope : model_.ropes) {
    const auto& [usual, for_long_rows] = frequencies_[i++];
    const at::Tensor positions = input.batch.positions.to(at::kFloat);
    const at::Tensor angles = at::outer(positions, usual);
    // By each row's own length, so that no row depends on those beside it.
    for (int64_t start = 0; const int64_t length : input.batch.rows.lengths) {
      if (!rope.long_frequencies.empty() && length > rope.short_context) {
        angles.narrow(0, start, length)
            .copy_(at::outer(positions.narrow(0, start, length), for_long_rows));
      }
      start += length;
    }
    input.angles.push_back(
        {.cos = angles.cos().mul_(rope.amplitude), .sin = angles.sin().mul_(rope.amplitude)});
  }
  return input;
}

void NativeNetwork::Forward(const MicroBatch& batch, const PassSettings& settings,
                            UnitHooks& hooks) {
  pass_ = Prepare(batch, settings);
  const bool training = settings.loss_factor.has_value();
  recomputes_ = training && settings.recomputes;
  const int first_trained = model_.FirstTrainedUnit();
  at::Tensor x;
  for (int unit = 0; unit < model_.units(); ++unit) {
    hooks.ForwardTo(unit);
    const bool recomputes = Recomputes(unit);
    if (recomputes) hooks.KeepInput(unit, x);
    x = Run(unit, x, training && !recomputes && unit >= first_trained ? &tapes_[unit] : nullptr,
            hooks);
    hooks.NoteOutput(unit, x);
  }
  if (!training) pass_ = {};
}

void NativeNetwork::Backward(const Routing& /*routing*/, UnitHooks& hooks) {
  const int first_trained = model_.FirstTrainedUnit();
  at::Tensor gradient;
  for (int unit = model_.head_unit(); unit >= first_trained; --unit) {
    hooks.BackwardTo(unit);
    if (Recomputes(unit)) Run(unit, hooks.TakeInput(unit), &tapes_[unit], hooks);
    gradient = tapes_[unit].Unwind(model_.graph[unit], std::move(gradient));
  }
  pass_ = {};
}

at::Tensor NativeNetwork::Run(int unit, const at::Tensor& x, Tape* tape, UnitHooks& hooks) const {
  const auto seed_dropout = [this, unit, &hooks](int64_t part) {
    if (has_dropout_) hooks.SeedDropout(unit, part);
  };
  seed_dropout(0);
  return RunUnit({.model = model_,
                  .weights = weights_,
                  .kernels = kernels_,
                  .trained_tokens = trained_tokens_,
                  .has_cuda_flash = IsAmpereOrLater(device_.compute_capability()),
                  .pass = pass_,
                  .seed_dropout = seed_dropout,
                  .note_logits = std::bind_front(&UnitHooks::NoteLogits, &hooks)},
                 model_.graph[unit], x, tape);
}

}  // namespace ballast
