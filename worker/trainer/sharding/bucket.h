#pragma once

#include <optional>
#include <vector>

#include "worker/trainer/device/transfers.h"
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
         const Kernels& kernels, const Transfers& transfers);

  const BucketLayout& layout() const { return layout_; }
  const std::vector<Piece>& pieces() const { return pieces_; }
  // By piece and padded, this rank's weights: fp32 masters if trainable, and groups if quantised.
  // From the first gather on, whoever changes them writes cast() too, if it is defined, and calls
  // NoteUpdate. Masters on the host may be moved with set_data.
  const std::vector<at::Tensor>& stored() const { return stored_; }
  // These two are whole shards, and lie where stored() does.
  const at::Tensor& cast() const { return cast_; }
  // fp32, summed over ranks and passes. Trainable buckets only.
  const at::Tensor& gradient() const { return gradient_; }
  void NoteUpdate() { kept_is_whole_ = uploaded_ = false; }
  // By piece, on the host: its largest magnitude, or NaN.
  at::Tensor Magnitudes() const;
  // By member. Their addresses last.
  std::vector<Weight>& weights() { return weights_; }

  // Gives the weights their values until Release. StartGather lets that run beside other work.
  void StartGather(at::ScalarType type);
  void Gather(at::ScalarType type);
  void Release();

  // The rest is for trainable buckets. Each pass opens the gradient, writes it, and reduces it; one
  // that is kept needs reducing only in the last.
  bool keeps_gradient() const { return keeping_.gradient; }
  void ForgetGradient();
  void OpenGradient();
  void StartReduce();
  // Returns gradient() as it is now, on the device.
  at::Tensor FinishReduce();
  // Of the parameters whose gradient on this rank was not finite before it was
  // reduced, the one that the backward pass reached first.
  std::optional<int> FirstOverflow() const;

 private:
  at::Tensor MakeOnDevice(int64_t length, at::ScalarType type) const;
  at::Tensor OurPart(const at::Tensor& whole) const;
  // So many elements from `offset`, padded; with a row for each group if it is quantised.
  at::Tensor Slice(const at::Tensor& buffer, int64_t offset, int64_t elements) const;
  void PointWeightsAt(const at::Tensor& whole, at::Tensor Weight::* part);
  void CopyPiecesTo(const at::Tensor& shard) const;
  void Upload(const at::Tensor& ours);
  bool NotesOwnSquares() const { return ranks_.size() > 1 || keeping_.on_host; }

  BucketLayout layout_;
  Keeping keeping_;
  Collectives& ranks_;
  const Kernels& kernels_;
  const Transfers& transfers_;
  std::vector<Piece> pieces_;
  std::vector<Weight> weights_;

  std::vector<at::Tensor> stored_;
  // All of those as one, unless they are masters on the host.
  at::Tensor shard_;
  // Of a frozen bucket, once they have been found.
  mutable at::Tensor magnitudes_;
  // The whole weights in the type that they are gathered in, if they are kept.
  at::Tensor kept_;
  // The shard in that type: our part of kept_, or in pinned memory.
  at::Tensor cast_;
  // The device's copy of a cast_ in pinned memory, unless that is streamed or a part of kept_.
  at::Tensor resident_;
  bool was_cast_ = false;
  bool kept_is_whole_ = false;
  bool uploaded_ = false;
  bool in_use_ = false;
  std::optional<Collectives::Ticket> gathering_;

  at::Tensor gradient_;
  at::Tensor unreduced_;
  // Whether any pass of this try has reached `gradient_`.
  bool reduced_ = false;
  Collectives::Ticket reducing_ = 0;
  std::optional<c10::Event> downloading_;
  // Of the unreduced gradients, by block.
  at::Tensor own_squares_;
};

using Buckets = std::vector<Bucket>;

}  // namespace ballast
