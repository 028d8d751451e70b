// The layers that models are made of. Each computes its result, and notes its backward pass on the
// tape, so they must be called as a chain: each on the result of the one before.
#pragma once

#include <optional>
#include <string>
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

struct Layers {
  const Model& model;
  const Weights& weights;
  const Kernels& kernels;
  // Lora::tokens, on the device.
  const at::Tensor& trained_tokens;
  bool drops;
  // Null if no backward pass follows.
  Tape* tape;

  // Rows of a table. Embeddings may be added together. `padding_id` may be -1.
  at::Tensor Embed(const std::string& module, const at::Tensor& ids, int64_t padding_id) const;
  // `x` is the residual stream; or if `stream` is given, it becomes that by having it added.
  at::Tensor Norm(const std::string& module, const at::Tensor& x,
                  const at::Tensor& stream = {}) const;
  at::Tensor Project(const std::vector<std::string>& modules, const at::Tensor& x) const;
  at::Tensor Drop(const at::Tensor& x, double share) const;
  at::Tensor Activate(const at::Tensor& x) const;
  // The activated first half of each row, times the second.
  at::Tensor Gate(const at::Tensor& joined) const;

  // These take each token's queries, keys and values, joined. The first two work in place.
  void NormHeads(const std::string& module, const at::Tensor& joined, int64_t first_head,
                 int64_t heads) const;
  void Rotate(const at::Tensor& joined, const Angles& angles) const;
  at::Tensor Attend(const at::Tensor& joined, const RowBounds& rows,
                    AttentionOptions options) const;

  at::Tensor Select(const at::Tensor& x, const at::Tensor& places) const;
  // The fp32 sum of the targets' losses. On a tape it also writes the head's gradients, for that
  // sum times `factor`, because the logits exist only a chunk at a time.
  at::Tensor Loss(const at::Tensor& x, const at::Tensor& targets,
                  std::optional<double> factor) const;
};

}  // namespace ballast
