#include "worker/trainer/engine/passes.h"

#include <cmath>

#include "common/base/units.h"
#include "common/storage/checksum.h"
#include "worker/trainer/base/activity.h"
#include "worker/trainer/policy/batch_order.h"

namespace ballast {
namespace {

Weights WeightsOf(const Model& model, Buckets& buckets) {
  Weights weights;
  for (Bucket& bucket : buckets) {
    for (size_t i = 0; const BucketLayout::Member& member : bucket.layout().members) {
      weights[model.parameters[member.parameter].name] = &bucket.weights()[i++];
    }
  }
  return weights;
}

}  // namespace

absl::StatusOr<Batch> Batch::Locate(const TokenFile& file, const std::vector<int64_t>& rows) {
  Batch batch;
  batch.file = &file;
  for (const int64_t row : rows) {
    ASSIGN_OR_RETURN(batch.rows.emplace_back(), file.Locate(row));
    batch.targets += batch.rows.back().targets;
  }
  return batch;
}

Passes::Passes(const Model& model, Buckets& buckets, const v1::Layout& layout,
               const Collectives& ranks, const Device& device, const Kernels& kernels)
    : model_(model),
      buckets_(buckets),
      ranks_(ranks),
      device_(device),
      kernels_(kernels),
      network_(model, WeightsOf(model, buckets), device, kernels),
      recompute_(layout.recompute_activations()),
      used_(model.units()),
      sums_(at::empty({model.units() + 1}, at::device(device.get()).dtype(at::kDouble))) {
  for (int unit = 0; unit < model.units(); ++unit) {
    for (Bucket& bucket : buckets) {
      if (StageUses(model, unit, bucket.layout().unit)) used_[unit].push_back(&bucket);
    }
  }
}

absl::StatusOr<PassResult> Passes::Run(const Batch& batch, const PassOptions& options) {
  const int64_t rows = std::ssize(batch.rows);
  const Range share = ShareOf(rows, ranks_.rank(), ranks_.size());
  const int64_t passes = CeilDiv(CeilDiv(rows, ranks_.size()), options.micro_batch);
  std::optional<double> loss_factor;
  if (options.loss_scale) {
    // Over the whole batch's targets, so the update does not depend on how it is cut up.
    loss_factor = *options.loss_scale / static_cast<double>(batch.targets);
    for (Bucket& bucket : buckets_) bucket.ForgetGradient();
  }
  sums_.zero_();
  PassResult result;
  for (int64_t index = 0; index < passes; ++index) {
    const int64_t begin = std::min(share.begin + (index * options.micro_batch), share.end);
    const int64_t count = std::min(options.micro_batch, share.end - begin);
    ASSIGN_OR_RETURN(
        MicroBatch ours,
        LoadMicroBatch(*batch.file, std::span(batch.rows).subspan(begin, count), device_.get()));
    if (!ours.empty()) result.tokens += ours.ids.numel();
    Pass pass{.options = options,
              .input = network_.Prepare(std::move(ours), loss_factor),
              .index = index,
              .is_last = index + 1 == passes,
              .inputs = std::vector<at::Tensor>(model_.units()),
              .tapes = std::vector<Tape>(model_.units())};
    Forward(pass);
    if (loss_factor) Backward(pass);
  }

  const at::Tensor host = device_.Read(sums_);
  const double* sums = host.data_ptr<double>();
  result.loss_sum = sums[model_.head_unit()];
  result.gradient_squares = sums[model_.units()];
  for (int unit = model_.head_unit(); unit >= 0; --unit) {
    if (!std::isfinite(sums[unit])) result.bad_unit = unit;
  }
  // A norm turns what is too large to square into zeros, and so would hide it from the loss.
  if (result.bad_unit && std::isfinite(result.loss_sum)) result.loss_sum = NAN;
  return result;
}

void Passes::Forward(Pass& pass) {
  const bool training = pass.options.loss_scale.has_value();
  const int head = model_.head_unit();
  if (training) EnterPhase(v1::Attempt::FORWARD);
  at::Tensor x;
  for (int unit = 0; unit <= head; ++unit) {
    Gather(unit, unit < head ? std::optional(unit + 1) : std::nullopt, pass.options.type);
    if (training && unit == head) OpenGradients(head);
    if (!pass.input.batch.empty()) {
      if (training && Recomputes(unit)) pass.inputs[unit] = x;
      const bool records = training && !Recomputes(unit) && unit >= first_trained_unit();
      x = Compute(pass, unit, x, records ? &pass.tapes[unit] : nullptr);
      sums_[unit].add_(x.sum(at::kFloat));
    }
    // The backward pass begins with the last two.
    if (!training || unit < head - 1) Release(unit);
  }
}

void Passes::Backward(Pass& pass) {
  EnterPhase(v1::Attempt::BACKWARD);
  at::Tensor gradient;
  for (int unit = model_.head_unit(); unit >= first_trained_unit(); --unit) {
    // The embedding's backward pass needs no weights.
    if (unit > 0)
      Gather(unit, unit > 1 ? std::optional(unit - 1) : std::nullopt, pass.options.type);
    OpenGradients(unit);
    if (!pass.input.batch.empty()) {
      Tape& tape = pass.tapes[unit];
      if (Recomputes(unit)) Compute(pass, unit, std::exchange(pass.inputs[unit], {}), &tape);
      gradient = tape.Unwind(model_.graph[unit], std::move(gradient));
    }
    Release(unit);
    FinishReduce(pass);
    StartReduce(pass, unit);
  }
  FinishReduce(pass);
}

at::Tensor Passes::Compute(const Pass& pass, int unit, const at::Tensor& input, Tape* tape) {
  // Seeded by place, so a recomputation, a replay and a resume all drop the same values.
  if (network_.has_dropout()) {
    device_.Seed(StableHash(absl::StrCat(ranks_.rank(), "/", pass.index, "/", unit),
                            pass.options.dropout_seed));
  }
  return network_.Forward(unit, pass.input, input, tape);
}

void Passes::Gather(int unit, std::optional<int> next, at::ScalarType type) {
  NoteMove();
  for (Bucket* bucket : used_[unit]) bucket->Gather(type);
  if (!next) return;
  for (Bucket* bucket : used_[*next]) bucket->StartGather(type);
}

void Passes::Release(int unit) {
  for (Bucket* bucket : used_[unit]) bucket->Release();
}

void Passes::OpenGradients(int unit) {
  for (Bucket* bucket : used_[unit]) {
    if (bucket->layout().trainable) bucket->OpenGradient();
  }
}

void Passes::StartReduce(const Pass& pass, int unit) {
  // A unit has at most one bucket of its own that is trained. A tied table waits for unit 0.
  for (Bucket* bucket : used_[unit]) {
    if (bucket->layout().unit != unit || !bucket->layout().trainable) continue;
    if (pass.is_last || !bucket->keeps_gradient()) (reducing_ = bucket)->StartReduce();
  }
}

void Passes::FinishReduce(const Pass& pass) {
  Bucket* bucket = std::exchange(reducing_, nullptr);
  if (bucket == nullptr) return;
  bucket->FinishReduce();
  if (!pass.is_last) return;
  // By block, then in fp64: one long fp32 sum would lose digits, and differently at each rank
  // count.
  sums_[model_.units()].add_(kernels_.BlockSquares(bucket->gradient()).sum(at::kDouble));
}

}  // namespace ballast
