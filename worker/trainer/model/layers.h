// The forward and backward pass of each kind of node.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "worker/trainer/data/micro_batch.h"
#include "worker/trainer/kernels/kernels.h"
#include "worker/trainer/model/model.h"
#include "worker/trainer/model/tape.h"

namespace ballast {

// RoPE's, in fp32: [tokens, pairs].
struct Angles {
  at::Tensor cos;
  at::Tensor sin;
};

// What the units share while they work on one micro-batch.
struct PassInput {
  MicroBatch batch;
  // For each of Model::ropes.
  std::vector<Angles> angles;
  // What the backward pass multiplies the sum of the losses by. None for a forward pass alone,
  // without dropout.
  std::optional<double> loss_factor;
  // As in PassSettings.
  int64_t mlp_chunk = INT64_MAX;
};

struct LayerContext {
  const Model& model;
  const Weights& weights;
  const Kernels& kernels;
  // Lora::tokens, on the device.
  const at::Tensor& trained_tokens;
  bool has_cuda_flash;
  const PassInput& pass;
  // For that part of the unit.
  std::function<void(int64_t part)> seed_dropout;
  // As UnitHooks::NoteLogits.
  std::function<void(const at::Tensor&)> note_logits;
};

// Runs the unit's nodes on `x`, which it leaves as it is. `tape` is null if no backward pass
// follows. The loss writes the head's gradients at once, since logits exist only a chunk at a time.
at::Tensor RunUnit(const LayerContext& context, const Unit& unit, const at::Tensor& x, Tape* tape);

}  // namespace ballast
