#include "worker/trainer/engine/stepper.h"

#include <algorithm>
#include <cmath>

#include "common/base/units.h"
#include "common/job/records.h"
#include "common/job/run_length.h"
#include "common/job/schedule.h"
#include "common/job/spec.h"
#include "common/storage/checksum.h"
#include "worker/trainer/base/activity.h"
#include "worker/trainer/engine/failure.h"
#include "worker/trainer/format/scalar_type.h"
#include "worker/trainer/policy/divergence.h"

namespace ballast {
namespace {

using Outcome = Replays::Outcome;

Buckets MakeBuckets(const Model& model, const v1::JobSpec& spec, const v1::Layout& layout,
                    Collectives& ranks, const Kernels& kernels, const Transfers& transfers) {
  Buckets buckets;
  for (const BucketLayout& each : LayOutBuckets(model, ranks.size())) {
    buckets.emplace_back(model, each, WhatIsKept(each, spec, layout), ranks, kernels, transfers);
  }
  return buckets;
}

std::string_view NameOf(at::ScalarType type) {
  if (type == at::kFloat) return "fp32";
  return type == at::kHalf ? "fp16" : "bf16";
}

}  // namespace

Stepper::Stepper(const Model& model, TransformersModel* module, const v1::JobSpec& spec,
                 const v1::Layout& layout, Collectives& ranks, const Device& device)
    : model_(model),
      spec_(spec),
      ranks_(ranks),
      device_(device),
      type_(ToScalarType(DTypeOfPrecision(spec.training().precision()))),
      micro_batch_(layout.micro_batch_size()),
      evaluation_micro_batch_(EvaluationMicroBatch(layout)),
      kernels_(ChooseKernels(spec.training().kernels(), device.get())),
      host_kernels_(layout.offload().empty() ? nullptr
                                             : ChooseKernels(spec.training().kernels(), at::kCPU)),
      transfers_(device.get()),
      buckets_(MakeBuckets(model, spec, layout, ranks, *kernels_, transfers_)),
      optimizer_(model, buckets_, spec.optimizer(), host_kernels_ ? *host_kernels_ : *kernels_),
      passes_(model, module, buckets_, layout, ranks, device, *kernels_, transfers_) {}

absl::StatusOr<StepOutcome> Stepper::Step(const TokenFile& data, v1::TrainState& state,
                                          const std::function<void()>& before_update) {
  const std::vector<int64_t> rows = BatchOrder::Of(spec_, data.set()).BatchAfter(state.rows_seen());
  const int64_t rows_seen = state.rows_seen() + std::ssize(rows);
  StepOutcome outcome;
  const auto is_passed = [&](int64_t place) { return place < rows_seen; };
  if (std::ranges::any_of(state.batches_to_skip(), is_passed)) {
    outcome.events.push_back(MakeEvent(
        v1::Event::BATCH_SKIPPED, state.step() + 1,
        absl::StrCat("The batch that diverged was left out before step ", state.step() + 1, ".")));
  } else {
    ASSIGN_OR_RETURN(const Batch batch, Batch::Locate(data, rows));
    Replays replays(spec_, state, NameOf(device_.wide_type()));
    ASSIGN_OR_RETURN(outcome.tokens, Settle(replays, batch, state));
    const v1::Scaler scaler = replays.ScalerAfter();
    outcome.events = replays.Events();
    if (replays.outcome() == Outcome::kDiverged) {
      ASSIGN_OR_RETURN(outcome.events.emplace_back(), HandleDivergence(replays, data, rows, state));
    } else if (replays.outcome() == Outcome::kUpdate) {
      EnterPhase(v1::Attempt::UPDATING);
      before_update();
      outcome.row = Update(replays, batch, data.rows(), state);
    }
    *state.mutable_scaler() = scaler;
    state.set_overflows(state.overflows() + replays.overflows());
  }
  if (!outcome.row) state.set_skipped_steps(state.skipped_steps() + 1);
  state.set_rows_seen(rows_seen);
  auto& to_skip = *state.mutable_batches_to_skip();
  to_skip.erase(std::remove_if(to_skip.begin(), to_skip.end(), is_passed), to_skip.end());
  return outcome;
}

v1::Step Stepper::Update(const Replays& replays, const Batch& batch, int64_t epoch_rows,
                         v1::TrainState& state) {
  // Skipped batches are counted in, so that they do not stretch the schedule of an epoch.
  const int64_t planned = TotalSteps(spec_, epoch_rows, state) +
                          (spec_.training().has_epochs() ? state.skipped_steps() : 0);
  v1::Step row;
  row.set_step(state.step() + 1);
  row.set_loss(replays.last().loss);
  row.set_grad_norm(replays.last().gradient_norm / replays.scale());
  row.set_learning_rate(LearningRate(spec_.optimizer(), state.step(), planned));
  row.set_loss_scale(replays.scale());
  row.set_target_tokens(batch.targets);
  row.set_tokens(batch.tokens);
  row.set_rows(static_cast<int32_t>(batch.rows.size()));
  row.set_rows_seen(state.rows_seen() + row.rows());
  const double clip = ClipFactor(row.grad_norm(), spec_.optimizer().max_grad_norm());
  optimizer_.Update(row.step(), row.learning_rate(), clip / replays.scale());
  state.set_step(row.step());
  state.set_target_tokens(state.target_tokens() + batch.targets);
  state.set_widened_steps(state.widened_steps() + (replays.widened() ? 1 : 0));
  RememberLoss(row.loss(), state);
  diverged_in_a_row_ = 0;
  return row;
}

absl::StatusOr<v1::Event> Stepper::HandleDivergence(const Replays& replays, const TokenFile& data,
                                                    const std::vector<int64_t>& rows,
                                                    const v1::TrainState& state) {
  const bool spiked = replays.last().kind == Verdict::Kind::kFinite;
  PassOptions options = Options(1, replays.widened());
  // A row's loss may be finite although its gradient is not.
  if (!spiked) options.loss_scale = 1;
  // One row for each rank at a time, so that each is seen alone.
  std::vector<RowLoss> losses;
  for (auto next = rows.begin(); next != rows.end();) {
    const std::vector<int64_t> some(next,
                                    next + std::min<int64_t>(ranks_.size(), rows.end() - next));
    ASSIGN_OR_RETURN(const Batch batch, Batch::Locate(data, some));
    ASSIGN_OR_RETURN(const PassResult mine, passes_.Run(batch, options));
    const bool overflowed = !spiked && std::ranges::any_of(buckets_, [](const Bucket& bucket) {
      return bucket.FirstOverflow().has_value();
    });
    const auto sums = ranks_.Exchange({overflowed ? NAN : mine.loss_sum});
    for (size_t i = 0; i < some.size(); ++i, ++next) {
      losses.push_back(
          {.row = *next, .loss = sums[i][0] / static_cast<double>(batch.rows[i].targets)});
    }
  }
  const std::string story = absl::StrCat(
      "Step ", state.step() + 1, " diverged: ", replays.Divergence(), ". ",
      NameOffendingRows(losses, spiked ? SpikeLimit(spec_.recovery(), state) : std::nullopt));
  if (spec_.recovery().on_divergence() != "skip") {
    v1::RankFailure facts;
    facts.set_cause(v1::Attempt::DIVERGED);
    facts.set_batch(state.rows_seen());
    return Failure(facts, story);
  }
  if (++diverged_in_a_row_ == kMostDivergedInARow) {
    return Failure(v1::Attempt::DIVERGED, story, " That makes ", kMostDivergedInARow,
                   " batches in a row, so skipping does not help.");
  }
  return MakeEvent(
      v1::Event::BATCH_SKIPPED, state.step() + 1,
      absl::StrCat(story, " The batch was dropped, as recovery.on_divergence is skip."));
}

absl::StatusOr<int64_t> Stepper::Settle(Replays& replays, const Batch& batch,
                                        const v1::TrainState& state) {
  int64_t tokens = 0;
  while (replays.outcome() == Outcome::kRun) {
    PassOptions options = Options(micro_batch_, replays.widened());
    options.loss_scale = replays.scale();
    options.dropout_seed = StableHash(absl::StrCat(state.rows_seen()), spec_.training().seed());
    ASSIGN_OR_RETURN(const PassResult mine, passes_.Run(batch, options));
    replays.Take(Judge(model_, buckets_, batch, options.type, mine, ranks_));
    tokens += mine.tokens;
  }
  return tokens;
}

PassOptions Stepper::Options(int64_t micro_batch, bool widened) const {
  PassOptions options;
  options.type = widened ? device_.wide_type() : type_;
  options.micro_batch = widened ? WideMicroBatch(micro_batch, NameOf(options.type)) : micro_batch;
  return options;
}

absl::StatusOr<PassResult> Stepper::Infer(const Batch& batch) {
  EnterPhase(v1::Attempt::EVALUATING);
  for (bool widened = false;; widened = true) {
    ASSIGN_OR_RETURN(PassResult result,
                     passes_.Run(batch, Options(evaluation_micro_batch_, widened)));
    const auto all = ranks_.Exchange(
        {std::exchange(result.loss_sum, 0), static_cast<double>(std::exchange(result.hits, 0))});
    for (const auto& theirs : all) {
      result.loss_sum += theirs[0];
      result.hits += static_cast<int64_t>(theirs[1]);
    }
    if (std::isfinite(result.loss_sum) || type_ != at::kHalf || widened) return result;
  }
}

}  // namespace ballast
