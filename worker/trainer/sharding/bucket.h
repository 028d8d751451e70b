#pragma once

#include <optional>
#include <vector>

#include "worker/trainer/sharding/collectives.h"
#include "worker/trainer/sharding/shard_layout.h"

namespace ballast {

// One rank's shard of a flat buffer of parameters and of their gradients, and
// the whole buffer while it is gathered.
class Bucket {
 public:
  Bucket(const Model& model, BucketLayout layout, Collectives& ranks, at::Device device);

  const BucketLayout& layout() const { return layout_; }
  const std::vector<Piece>& pieces() const { return pieces_; }
  // This rank's weights: fp32 masters if trainable.
  const at::Tensor& shard() const { return shard_; }
  // fp32, summed over ranks and passes. Trainable buckets only.
  const at::Tensor& gradient() const { return gradient_; }

  // Collective, unless already gathered.
  void Gather(at::ScalarType type);
  // Frees the gathered weights. Autograd's references to them stay, and are
  // good again after the next Gather in the same type.
  void Release();
  // By member: whole weights, which are autograd leaves if trainable.
  const std::vector<at::Tensor>& weights() const { return weights_; }

  void ZeroGradient();
  // Adds to this rank's whole gradient of one member.
  void Accumulate(size_t member, const at::Tensor& gradient);
  // Collective: adds every rank's whole gradients into the shards, and frees them.
  void Reduce();
  // Of the parameters whose gradient on this rank was not finite before it was
  // reduced, the one that the backward pass reached first.
  std::optional<int> FirstOverflow() const;

 private:
  const at::Tensor& Unreduced();

  const Model& model_;
  BucketLayout layout_;
  Collectives& ranks_;
  std::vector<Piece> pieces_;
  at::Tensor shard_;
  at::Tensor gradient_;
  at::Tensor full_;
  bool gathered_ = false;
  std::vector<at::Tensor> weights_;
  at::Tensor unreduced_;
  // Sums of the unreduced gradients by block: finite exactly if they were.
  at::Tensor block_sums_;
};

using Buckets = std::vector<Bucket>;

}  // namespace ballast
