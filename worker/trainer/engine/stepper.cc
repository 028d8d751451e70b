#include "worker/trainer/engine/stepper.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "common/checksum.h"
#include "common/records.h"
#include "common/spec.h"
#include "common/units.h"
#include "worker/trainer/activity.h"
#include "worker/trainer/engine/divergence.h"
#include "worker/trainer/engine/failure.h"
#include "worker/trainer/format/scalar_type.h"
#include "worker/trainer/optim/scaler.h"
#include "worker/trainer/optim/schedule.h"

namespace ballast {
namespace {

using Kind = Verdict::Kind;

Buckets MakeBuckets(const Model& model, const v1::JobSpec& spec, const v1::Layout& layout,
                    Collectives& ranks, const Kernels& kernels) {
  Buckets buckets;
  for (const BucketLayout& each : LayOutBuckets(model, ranks.size())) {
    buckets.emplace_back(model, each, WhatIsKept(each, spec, layout), ranks, kernels);
  }
  return buckets;
}

std::string_view NameOf(at::ScalarType type) {
  if (type == at::kFloat) return "fp32";
  return type == at::kHalf ? "fp16" : "bf16";
}

v1::Event MakeEvent(v1::Event::Kind kind, int step, const std::string& message) {
  v1::Event event;
  event.set_kind(kind);
  event.set_step(step);
  event.set_message(message);
  return event;
}

}  // namespace

Stepper::Stepper(const Model& model, const v1::JobSpec& spec, const v1::Layout& layout,
                 Collectives& ranks, const Device& device)
    : model_(model),
      spec_(spec),
      ranks_(ranks),
      device_(device),
      type_(ToScalarType(DTypeOfPrecision(spec.training().precision()))),
      micro_batch_(layout.micro_batch_size()),
      evaluation_micro_batch_(EvaluationMicroBatch(layout)),
      kernels_(ChooseKernels(spec.training().kernels(), device.get())),
      buckets_(MakeBuckets(model, spec, layout, ranks, *kernels_)),
      optimizer_(model, buckets_, spec.optimizer(), *kernels_),
      passes_(model, buckets_, layout, ranks, device, *kernels_) {}

absl::StatusOr<StepOutcome> Stepper::Step(const TokenFile& data, v1::TrainState& state,
                                          const std::function<void()>& before_update) {
  const BatchOrder order{.rows = data.rows(),
                         .batch_size = spec_.training().batch_size(),
                         .shuffle = spec_.data().shuffle(),
                         .seed = spec_.training().seed()};
  const std::vector<int64_t> rows = order.BatchAfter(state.rows_seen());
  const int64_t rows_seen = state.rows_seen() + std::ssize(rows);
  StepOutcome outcome;
  const auto is_passed = [&](int64_t place) { return place < rows_seen; };
  if (std::ranges::any_of(state.batches_to_skip(), is_passed)) {
    outcome.events.push_back(MakeEvent(
        v1::Event::BATCH_SKIPPED, state.step() + 1,
        absl::StrCat("The batch that diverged was left out before step ", state.step() + 1, ".")));
  } else {
    ASSIGN_OR_RETURN(const Batch batch, Batch::Locate(data, rows));
    ASSIGN_OR_RETURN(const Tries tries, TryUntilSettled(batch, state));
    const v1::Scaler scaler = ScalerAfter(tries, state);
    outcome.events = Describe(tries, state, scaler);
    outcome.tokens = tries.tokens;
    if (!tries.divergence.empty()) {
      ASSIGN_OR_RETURN(outcome.events.emplace_back(), HandleDivergence(tries, data, rows, state));
    } else if (!tries.skipped) {
      EnterPhase(v1::Attempt::UPDATING);
      before_update();
      outcome.row = Update(tries, batch, state);
    }
    *state.mutable_scaler() = scaler;
    state.set_overflows(state.overflows() + tries.overflows);
  }
  if (!outcome.row) state.set_skipped_steps(state.skipped_steps() + 1);
  state.set_rows_seen(rows_seen);
  auto& to_skip = *state.mutable_batches_to_skip();
  to_skip.erase(std::remove_if(to_skip.begin(), to_skip.end(), is_passed), to_skip.end());
  return outcome;
}

v1::Step Stepper::Update(const Tries& tries, const Batch& batch, v1::TrainState& state) {
  // Skipped batches are counted in, so that they do not stretch the schedule of an epoch.
  const int64_t planned = TotalSteps(spec_, batch.file->rows(), state) +
                          (spec_.training().has_epochs() ? state.skipped_steps() : 0);
  v1::Step row;
  row.set_step(state.step() + 1);
  row.set_loss(tries.last.loss);
  row.set_grad_norm(tries.last.gradient_norm / tries.scale);
  row.set_learning_rate(LearningRate(spec_.optimizer(), state.step(), planned));
  row.set_loss_scale(tries.scale);
  row.set_target_tokens(batch.targets);
  const double limit = spec_.optimizer().max_grad_norm();
  const double clip = limit > 0 ? std::min(1.0, limit / (row.grad_norm() + 1e-6)) : 1;
  optimizer_.Update(row.step(), row.learning_rate(), clip / tries.scale);
  state.set_step(row.step());
  state.set_target_tokens(state.target_tokens() + batch.targets);
  state.set_widened_steps(state.widened_steps() + (tries.widened ? 1 : 0));
  RememberLoss(row.loss(), state);
  diverged_in_a_row_ = 0;
  return row;
}

absl::StatusOr<v1::Event> Stepper::HandleDivergence(const Tries& tries, const TokenFile& data,
                                                    const std::vector<int64_t>& rows,
                                                    const v1::TrainState& state) {
  const bool spiked = tries.last.kind == Kind::kFinite;
  PassOptions options = Options(1, tries.widened);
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
      "Step ", state.step() + 1, " diverged: ", tries.divergence, ". ",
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

absl::StatusOr<Stepper::Tries> Stepper::TryUntilSettled(const Batch& batch,
                                                        const v1::TrainState& state) {
  Tries tries;
  tries.scale = state.scaler().scale();
  while (true) {
    PassOptions options = Options(micro_batch_, tries.widened);
    options.loss_scale = tries.scale;
    options.dropout_seed = StableHash(absl::StrCat(state.rows_seen()), spec_.training().seed());
    ASSIGN_OR_RETURN(const PassResult mine, passes_.Run(batch, options));
    tries.last = Judge(model_, buckets_, batch, options.type, mine, ranks_);
    if (tries.overflows == 0) tries.first = tries.last;
    tries.tokens += mine.tokens;
    if (tries.last.kind == Kind::kFinite) {
      if (const auto limit = SpikeLimit(spec_.recovery(), state);
          limit && tries.last.loss >= *limit) {
        tries.divergence = absl::StrFormat(
            "its loss of %.4g is %.3g times the recent median (recovery.spike_factor is %g)",
            tries.last.loss, tries.last.loss / *limit * spec_.recovery().spike_factor(),
            spec_.recovery().spike_factor());
      }
      return tries;
    }
    if (options.type != at::kHalf) {
      tries.divergence = absl::StrCat(tries.last.where, " is not finite in ", NameOf(options.type));
      return tries;
    }
    ++tries.overflows;
    const std::optional<double> lower = LowerScale(spec_.loss_scale(), tries.scale);
    tries.widened = tries.last.kind == Kind::kBadForward || !lower;
    tries.skipped = !tries.widened && spec_.loss_scale().on_overflow() == "skip";
    if (tries.skipped) return tries;
    tries.scale = tries.widened ? 1 : lower.value_or(1);
  }
}

v1::Scaler Stepper::ScalerAfter(const Tries& tries, const v1::TrainState& state) const {
  // An overflow in the forward pass says nothing about the scale.
  if (type_ != at::kHalf || tries.first.kind == Kind::kBadForward) return state.scaler();
  // The initial scale is only a guess, so step 1 adopts the one that worked.
  if (state.step() == 0 && tries.overflows > 0 && !tries.widened && !tries.skipped) {
    v1::Scaler adopted;
    adopted.set_scale(tries.scale);
    return adopted;
  }
  return NextScaler(spec_.loss_scale(), state.scaler(), tries.overflows > 0);
}

std::vector<v1::Event> Stepper::Describe(const Tries& tries, const v1::TrainState& before,
                                         const v1::Scaler& after) const {
  std::vector<v1::Event> events;
  if (tries.overflows == 0) return events;
  const int step = before.step() + 1;
  const auto add = [&](v1::Event::Kind kind, const std::string& message) {
    events.push_back(MakeEvent(kind, step, message));
  };
  std::string story = absl::StrFormat("Step %d overflowed fp16 at scale %.15g, first in %s.", step,
                                      before.scaler().scale(), tries.first.where);
  if (!tries.widened && !tries.skipped) {
    absl::StrAppendFormat(&story, " The batch fit at %.15g after %s.", tries.scale,
                          Count(tries.overflows, "replay"));
  }
  add(v1::Event::OVERFLOWED,
      absl::StrFormat("%s The lasting scale is %.15g.", story, after.scale()));
  if (tries.skipped) {
    add(v1::Event::BATCH_SKIPPED, absl::StrCat("A batch was dropped before step ", step,
                                               ", as loss_scale.on_overflow is skip (",
                                               before.skipped_steps() + 1, " so far)."));
  }
  if (tries.widened && tries.divergence.empty()) {
    add(v1::Event::STEP_WIDENED,
        absl::StrCat("No scale could help step ", step, ", so it was redone in ",
                     NameOf(device_.wide_type()), "."));
  }
  return events;
}

PassOptions Stepper::Options(int64_t micro_batch, bool widened) const {
  PassOptions options;
  options.type = widened ? device_.wide_type() : type_;
  // Activations twice as wide must still fit.
  options.micro_batch =
      widened && options.type == at::kFloat ? CeilDiv(micro_batch, 2) : micro_batch;
  return options;
}

absl::StatusOr<double> Stepper::Evaluate(const TokenFile& data) {
  EnterPhase(v1::Attempt::EVALUATING);
  const BatchOrder order{.rows = data.rows(), .batch_size = spec_.training().batch_size()};
  double loss_sum = 0;
  int64_t targets = 0;
  for (int64_t seen = 0; seen < data.rows(); seen += order.batch_size) {
    ASSIGN_OR_RETURN(const Batch batch, Batch::Locate(data, order.BatchAfter(seen)));
    double sum = 0;
    for (const bool widened : {false, true}) {
      ASSIGN_OR_RETURN(const PassResult mine,
                       passes_.Run(batch, Options(evaluation_micro_batch_, widened)));
      sum = 0;
      for (const auto& theirs : ranks_.Exchange({mine.loss_sum})) sum += theirs[0];
      if (std::isfinite(sum) || type_ != at::kHalf) break;
    }
    loss_sum += sum;
    targets += batch.targets;
  }
  return loss_sum / static_cast<double>(targets);
}

}  // namespace ballast
