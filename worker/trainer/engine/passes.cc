#include "worker/trainer/engine/passes.h"

#include <cmath>

#include "common/checksum.h"
#include "common/units.h"
#include "worker/trainer/activity.h"
#include "worker/trainer/data/batch_order.h"

namespace ballast {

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
               const Collectives& ranks, const Device& device)
    : model_(model),
      buckets_(buckets),
      ranks_(ranks),
      device_(device),
      network_(model, device.get()),
      resident_(layout.sharding() == "optimizer"),
      recompute_(layout.recompute_activations()),
      used_(model.units()) {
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
  const at::Tensor sums = at::zeros({model_.units()}, at::device(device_.get()).dtype(at::kDouble));
  if (options.loss_scale) {
    for (Bucket& bucket : buckets_) bucket.ZeroGradient();
  }
  int64_t tokens = 0;
  for (int64_t index = 0; index < passes; ++index) {
    const int64_t begin = std::min(share.begin + (index * options.micro_batch), share.end);
    const int64_t count = std::min(options.micro_batch, share.end - begin);
    Pass pass{.options = options, .batch = {}, .index = index, .links = {}};
    ASSIGN_OR_RETURN(
        pass.batch,
        LoadMicroBatch(*batch.file, std::span(batch.rows).subspan(begin, count), device_.get()));
    if (!pass.batch.empty()) tokens += pass.batch.ids.numel();
    Forward(pass, sums);
    // Over the whole batch's targets, so the update does not depend on how it is cut up.
    if (options.loss_scale)
      Backward(pass, *options.loss_scale / static_cast<double>(batch.targets));
  }
  for (Bucket& bucket : buckets_) bucket.Release();
  if (resident_ && options.loss_scale) {
    for (Bucket& bucket : buckets_) bucket.Reduce();
  }

  const at::Tensor host = sums.cpu();
  const std::span<const double> by_unit(host.data_ptr<double>(), host.numel());
  PassResult result{.loss_sum = by_unit.back(), .bad_unit = {}, .tokens = tokens};
  for (int unit = model_.head_unit(); unit >= 0; --unit) {
    if (!std::isfinite(by_unit[unit])) result.bad_unit = unit;
  }
  return result;
}

void Passes::Forward(Pass& pass, const at::Tensor& sums) {
  const bool training = pass.options.loss_scale.has_value();
  if (training) EnterPhase(v1::Attempt::FORWARD);
  pass.links.resize(model_.units());
  at::Tensor x;
  for (int unit = 0; unit < model_.units(); ++unit) {
    Gather(unit, pass.options.type);
    if (!pass.batch.empty()) {
      // Each unit is a graph of its own, so that the engine decides when it runs.
      if (training && unit > first_trained_unit()) x.requires_grad_();
      const at::AutoGradMode recording(training && !Recomputes(unit));
      const at::Tensor output = Compute(pass, unit, x);
      if (training) pass.links[unit] = {.input = x, .output = output};
      x = output.detach();
      sums[unit].add_(x.sum(at::kFloat));
    }
    // The backward pass begins with the head.
    if (!training || unit < model_.head_unit()) Release(unit);
  }
}

void Passes::Backward(Pass& pass, double loss_factor) {
  EnterPhase(v1::Attempt::BACKWARD);
  at::Tensor gradient = at::full({}, loss_factor, at::device(device_.get()).dtype(at::kFloat));
  for (int unit = model_.head_unit(); unit >= first_trained_unit(); --unit) {
    Gather(unit, pass.options.type);
    if (!pass.batch.empty()) {
      Link link = std::move(pass.links[unit]);
      if (Recomputes(unit)) link.output = Compute(pass, unit, link.input);
      gradient = Differentiate(unit, std::move(link), gradient);
    }
    Release(unit);
    if (resident_) continue;
    for (Bucket* bucket : used_[unit]) bucket->Reduce();
  }
}

at::Tensor Passes::Compute(const Pass& pass, int unit, const at::Tensor& input) {
  // Seeded by place, so a recomputation, a replay and a resume all drop the same values.
  if (network_.has_dropout()) {
    device_.Seed(StableHash(absl::StrCat(ranks_.rank(), "/", pass.index, "/", unit),
                            pass.options.dropout_seed));
  }
  Weights weights;
  for (const Bucket* bucket : used_[unit]) {
    for (size_t i = 0; const BucketLayout::Member& member : bucket->layout().members) {
      weights[model_.parameters[member.parameter].name] = bucket->weights()[i++];
    }
  }
  return network_.Forward(unit, weights, pass.batch, input, pass.options.loss_scale.has_value());
}

at::Tensor Passes::Differentiate(int unit, Link link, const at::Tensor& output_gradient) {
  std::vector<at::Tensor> leaves;
  for (const Bucket* bucket : used_[unit]) {
    if (!bucket->layout().trainable) continue;
    leaves.insert(leaves.end(), bucket->weights().begin(), bucket->weights().end());
  }
  const bool has_input = unit > first_trained_unit();
  if (has_input) leaves.push_back(link.input);
  if (leaves.empty()) return {};
  std::vector<at::Tensor> gradients =
      torch::autograd::grad({link.output}, leaves, {output_gradient}, /*retain_graph=*/false,
                            /*create_graph=*/false, /*allow_unused=*/true);
  link = {};
  // The weights go before the fp32 gradient buffer comes.
  Release(unit);
  auto next = gradients.begin();
  for (Bucket* bucket : used_[unit]) {
    if (!bucket->layout().trainable) continue;
    for (size_t member = 0; member < bucket->weights().size(); ++member, ++next) {
      if (next->defined()) bucket->Accumulate(member, std::exchange(*next, {}));
    }
  }
  return has_input ? gradients.back() : at::Tensor();
}

void Passes::Gather(int unit, at::ScalarType type) {
  NoteMove();
  for (Bucket* bucket : used_[unit]) bucket->Gather(type);
}

void Passes::Release(int unit) {
  if (resident_) return;
  for (Bucket* bucket : used_[unit]) bucket->Release();
}

}  // namespace ballast
