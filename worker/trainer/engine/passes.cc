#include "worker/trainer/engine/passes.h"

#include <cmath>

#include "common/base/units.h"
#include "common/data/batch_order.h"
#include "common/storage/checksum.h"
#include "worker/trainer/base/activity.h"
#include "worker/trainer/model/native_network.h"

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

void TakePredictions(const std::vector<at::Tensor>& chunks, const MicroBatch& batch,
                     PassResult& result) {
  const at::Tensor both = at::stack({at::cat(chunks), batch.targets}).cpu();
  const at::Tensor predicted = both[0].to(at::kInt);
  result.hits += both[0].eq(both[1]).sum().item<int64_t>();
  std::copy_n(predicted.data_ptr<int32_t>(), predicted.numel(),
              std::back_inserter(result.predictions));
}

}  // namespace

absl::StatusOr<Batch> Batch::Locate(const TokenFile& file, const std::vector<int64_t>& rows) {
  Batch batch;
  for (const int64_t row : rows) {
    ASSIGN_OR_RETURN(batch.rows.emplace_back(), file.Locate(row));
    batch.targets += batch.rows.back().targets;
    batch.tokens += batch.rows.back().length;
  }
  batch.read = [&file, extents = batch.rows](int64_t place) { return file.Read(extents[place]); };
  return batch;
}

Batch Batch::ToContinue(std::vector<std::vector<int32_t>> rows) {
  Batch batch;
  batch.rows.resize(rows.size());
  batch.targets = std::ssize(rows);
  batch.read = [rows = std::move(rows)](int64_t place) {
    TokenFile::Row row{.ids = rows[place],
                       .labels = std::vector(rows[place].size(), kIgnoredLabel)};
    row.ids.push_back(rows[place].back());
    row.labels.push_back(rows[place].back());
    return row;
  };
  return batch;
}

Passes::Passes(const Model& model, TransformersModel* module, Buckets& buckets,
               const v1::Layout& layout, Collectives& ranks, const Device& device,
               const Kernels& kernels, const Transfers& transfers)
    : model_(model),
      buckets_(buckets),
      ranks_(ranks),
      device_(device),
      kernels_(kernels),
      network_(
          module != nullptr
              ? module->MakeNetwork(WeightsOf(model, buckets), layout, device, kernels)
              : std::make_unique<NativeNetwork>(model, WeightsOf(model, buckets), device, kernels)),
      recompute_(layout.recompute_activations()),
      inputs_(model.units(), layout.offload() == "all", transfers),
      used_(model.units()),
      sums_(at::empty({model.units() + 1}, at::device(device.get()).dtype(at::kDouble))) {
  for (int unit = 0; unit < model.units(); ++unit) {
    for (Bucket& bucket : buckets) {
      if (StageUses(model, unit, bucket.layout())) used_[unit].push_back(&bucket);
    }
  }
}

absl::StatusOr<PassResult> Passes::Run(const Batch& batch, const PassOptions& options) {
  const int64_t rows = std::ssize(batch.rows);
  const Range share = ShareOf(rows, ranks_.rank(), ranks_.size());
  const int64_t passes = CeilDiv(CeilDiv(rows, ranks_.size()), options.micro_batch);
  const bool training = options.loss_scale.has_value();
  PassSettings settings{.type = options.type, .drops = training, .recomputes = recompute_};
  const auto begin = [&](int64_t index) -> absl::StatusOr<MicroBatch> {
    pass_ = {.settings = settings,
             .dropout_seed = options.dropout_seed,
             .index = index,
             .is_last = index + 1 == passes};
    const int64_t first = std::min(share.begin + (index * options.micro_batch), share.end);
    const int64_t count = std::min(options.micro_batch, share.end - first);
    if (recompute_ || !training) pass_.settings.mlp_chunk = count * kMlpChunk;
    std::vector<TokenFile::Row> ours;
    for (int64_t place = first; place < first + count; ++place) {
      ASSIGN_OR_RETURN(ours.emplace_back(), batch.read(place));
    }
    return MakeMicroBatch(ours, device_.get());
  };
  // The auxiliary loss is that of the whole batch, so every pass needs all the others' routes.
  const int experts = training && model_.module ? model_.module->balanced_experts() : 0;
  Routing routing{.counts = std::vector<double>(experts > 0 ? experts + 1 : 0),
                  .targets = batch.targets};
  if (experts > 0 && passes > 1) {
    for (int64_t index = 0; index < passes; ++index) {
      ASSIGN_OR_RETURN(const MicroBatch ours, begin(index));
      Forward(ours);
      if (!ours.empty()) network_->CountRoutes(routing.counts);
    }
    SumOverRanks(routing.counts);
  }
  if (options.loss_scale) {
    // Over the whole batch's targets, so the update does not depend on how it is cut up.
    settings.loss_factor = *options.loss_scale / static_cast<double>(batch.targets);
    for (Bucket& bucket : buckets_) bucket.ForgetGradient();
  }
  sums_.zero_();
  PassResult result;
  for (int64_t index = 0; index < passes; ++index) {
    ASSIGN_OR_RETURN(const MicroBatch ours, begin(index));
    if (!ours.empty()) result.tokens += ours.ids.numel();
    Forward(ours);
    if (!training && !ours.empty())
      TakePredictions(std::exchange(pass_.predictions, {}), ours, result);
    if (!training) continue;
    if (experts > 0 && passes == 1) {
      if (!ours.empty()) network_->CountRoutes(routing.counts);
      SumOverRanks(routing.counts);
    }
    EnterPhase(v1::Attempt::BACKWARD);
    if (!ours.empty()) network_->Backward(routing, *this);
    FinishBackward();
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

absl::StatusOr<std::string> Passes::Prove() {
  const auto rehearse = [&](const auto& forward, const auto& backward) {
    pass_ = {.settings = {.loss_factor = backward ? std::optional(1.0) : std::nullopt}};
    for (Bucket& bucket : buckets_) bucket.ForgetGradient();
    forward(*this);
    FinishForward();
    if (!backward) return;
    backward(*this);
    FinishBackward();
  };
  return network_->Prove(rehearse, [&](bool mine) {
    return std::ranges::min(ranks_.Exchange({mine ? 1.0 : 0.0})).front() != 0;
  });
}

void Passes::Forward(const MicroBatch& batch) {
  if (pass_.settings.drops) EnterPhase(v1::Attempt::FORWARD);
  if (!batch.empty()) network_->Forward(batch, pass_.settings, *this);
  FinishForward();
}

void Passes::ForwardTo(int unit) {
  const bool training = pass_.settings.loss_factor.has_value();
  const int head = model_.head_unit();
  while (pass_.up < unit) {
    // The backward pass begins with the last two.
    if (pass_.up >= 0 && (!training || pass_.up < head - 1)) Release(pass_.up);
    const int next = ++pass_.up;
    Gather(next, next < head ? std::optional(next + 1) : std::nullopt);
    if (training && next == head) OpenGradients(head);
  }
}

void Passes::FinishForward() {
  ForwardTo(model_.head_unit());
  pass_.down = model_.units();
  if (!pass_.settings.loss_factor) Release(model_.head_unit(), /*is_over=*/true);
}

void Passes::BackwardTo(int unit) {
  while (pass_.down > unit) {
    if (pass_.down < model_.units()) {
      Release(pass_.down);
      StartReduce(pass_.down);
    }
    const int next = --pass_.down;
    // The embedding's backward pass needs no weights.
    if (next > 0) Gather(next, next > 1 ? std::optional(next - 1) : std::nullopt);
    OpenGradients(next);
  }
}

void Passes::FinishBackward() {
  BackwardTo(model_.FirstTrainedUnit());
  Release(pass_.down, /*is_over=*/true);
  StartReduce(pass_.down);
  FinishReduce();
}

void Passes::SeedDropout(int unit, int64_t part) {
  const std::string place = absl::StrCat(ranks_.rank(), "/", pass_.index, "/", unit);
  device_.Seed(StableHash(place, pass_.dropout_seed) + part);
}

void Passes::NoteOutput(int unit, const at::Tensor& output) {
  sums_[unit].add_(output.sum(at::kFloat));
}

void Passes::SumOverRanks(std::vector<double>& counts) {
  const std::vector<std::vector<double>> all = ranks_.Exchange(counts);
  std::ranges::fill(counts, 0);
  for (const std::vector<double>& theirs : all)
    std::ranges::transform(counts, theirs, counts.begin(), std::plus());
}

void Passes::Gather(int unit, std::optional<int> next) {
  NoteMove();
  for (Bucket* bucket : used_[unit]) bucket->Gather(pass_.settings.type);
  if (!next) return;
  for (Bucket* bucket : used_[*next]) bucket->StartGather(pass_.settings.type);
}

void Passes::Release(int unit, bool is_over) {
  for (Bucket* bucket : used_[unit]) {
    if (is_over || !bucket->layout().shared) bucket->Release();
  }
}

void Passes::OpenGradients(int unit) {
  for (Bucket* bucket : used_[unit]) {
    if (bucket->layout().trainable) bucket->OpenGradient();
  }
}

void Passes::StartReduce(int unit) {
  FinishReduce();
  // A tied table, like all that is shared, waits for unit 0.
  for (Bucket* bucket : used_[unit]) {
    if (bucket->layout().unit != unit || !bucket->layout().trainable) continue;
    FinishReduce();
    if (pass_.is_last || !bucket->keeps_gradient()) (reducing_ = bucket)->StartReduce();
  }
}

void Passes::FinishReduce() {
  Bucket* bucket = std::exchange(reducing_, nullptr);
  if (bucket == nullptr) return;
  const at::Tensor gradient = bucket->FinishReduce();
  if (!pass_.is_last) return;
  // By block, then in fp64: one long fp32 sum would lose digits, and differently at each rank
  // count.
  sums_[model_.units()].add_(kernels_.BlockSquares(gradient).sum(at::kDouble));
}

}  // namespace ballast
