#pragma once

#include <optional>
#include <vector>

#include "worker/trainer/kernels/kernels.h"
#include "worker/trainer/model/tape.h"
#include "worker/trainer/sharding/collectives.h"
#include "worker/trainer/sharding/shard_layout.h"

namespace ballast {

// One rank's shard of a flat buffer of parameters and of their gradients, and the whole buffers
// while they are in use. All ranks must gather and reduce alike.
class Bucket {
 public:
  Bucket(const Model& model, BucketLayout layout, const Keeping& keeping, Collectives& ranks,
         const Kernels& kernels);

  const BucketLayout& layout() const { return layout_; }
  const std::vector<Piece>& pieces() const { return pieces_; }
  // This rank's weights: fp32 masters if trainable. From the first gather on, whoever changes them
  // writes cast() too, if it is defined, and calls NoteUpdate.
  const at::Tensor& shard() const { return shard_; }
  const at::Tensor& cast() const { return cast_; }
  void NoteUpdate() { kept_is_whole_ = false; }
  // fp32, summed over ranks and passes. Trainable buckets only.
  const at::Tensor& gradient() const { return gradient_; }
  // By member. Their addresses last.
  std::vector<Weight>& weights() { return weights_; }

  // Gives the weights their values until Release. StartGather lets that run beside other work.
  void StartGather(at::ScalarType type);
  void Gather(at::ScalarType type);
  void Release();

  // The rest is for trainable buckets. Each pass opens the gradient, writes it, and reduces it; one
  // that is kept needs reducing only in the last.
  bool keeps_gradient() const { return keeps_gradient_; }
  void ForgetGradient();
  void OpenGradient();
  void StartReduce();
  void FinishReduce();
  // Of the parameters whose gradient on this rank was not finite before it was
  // reduced, the one that the backward pass reached first.
  std::optional<int> FirstOverflow() const;

 private:
  at::Tensor OurPart(const at::Tensor& whole) const;
  void PointWeightsAt(const at::Tensor& whole, at::Tensor Weight::* part);

  const Model& model_;
  BucketLayout layout_;
  Collectives& ranks_;
  const Kernels& kernels_;
  std::vector<Piece> pieces_;
  std::vector<Weight> weights_;

  at::Tensor shard_;
  // The whole weights in the compute type, if they are kept; and our part, unless it is the shard.
  at::Tensor kept_;
  at::Tensor cast_;
  bool was_cast_ = false;
  bool kept_is_whole_ = false;
  bool in_use_ = false;
  std::optional<Collectives::Ticket> gathering_;

  bool keeps_gradient_;
  at::Tensor gradient_;
  at::Tensor unreduced_;
  // Whether any pass of this try has reached `gradient_`.
  bool reduced_ = false;
  Collectives::Ticket reducing_ = 0;
  // Of the unreduced gradients, by block. A lone rank needs none.
  at::Tensor own_squares_;
};

using Buckets = std::vector<Bucket>;

}  // namespace ballast
