#include "worker/trainer/policy/replay.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/base/units.h"
#include "worker/trainer/policy/divergence.h"
#include "worker/trainer/policy/scaler.h"

namespace ballast {

using Kind = Verdict::Kind;

void Replays::Take(const Verdict& verdict) {
  last_ = verdict;
  if (overflows_ == 0) first_ = verdict;
  if (verdict.kind == Kind::kFinite) {
    const std::optional<double> limit = SpikeLimit(spec_.recovery(), state_);
    outcome_ = limit && verdict.loss >= *limit ? Outcome::kDiverged : Outcome::kUpdate;
    return;
  }
  if (precision() != "fp16") {
    outcome_ = Outcome::kDiverged;
    return;
  }
  ++overflows_;
  const std::optional<double> lower = LowerScale(spec_.loss_scale(), scale_);
  if (verdict.kind == Kind::kBadForward || !lower) {
    widened_ = true;
    scale_ = 1;
  } else if (spec_.loss_scale().on_overflow() == "skip") {
    outcome_ = Outcome::kSkip;
  } else {
    scale_ = *lower;
  }
}

std::string Replays::Divergence() const {
  const std::optional<double> limit = SpikeLimit(spec_.recovery(), state_);
  if (last_.kind != Kind::kFinite || !limit) {
    return absl::StrCat(last_.where, " is not finite in ", precision());
  }
  const double factor = spec_.recovery().spike_factor();
  return absl::StrFormat(
      "its loss of %.4g is %.3g times the recent median (recovery.spike_factor is %g)", last_.loss,
      last_.loss / *limit * factor, factor);
}

v1::Scaler Replays::ScalerAfter() const {
  // An overflow in the forward pass says nothing about the scale.
  if (spec_.training().precision() != "fp16" || first_.kind == Kind::kBadForward) {
    return state_.scaler();
  }
  // The initial scale is only a guess, so step 1 adopts the one that worked.
  if (state_.step() == 0 && overflows_ > 0 && !widened_ && outcome_ != Outcome::kSkip) {
    v1::Scaler adopted;
    adopted.set_scale(scale_);
    return adopted;
  }
  return NextScaler(spec_.loss_scale(), state_.scaler(), overflows_ > 0);
}

std::vector<v1::Event> Replays::Events() const {
  if (overflows_ == 0) return {};
  const int step = state_.step() + 1;
  std::string story = absl::StrFormat("Step %d overflowed fp16 at scale %.15g, first in %s.", step,
                                      state_.scaler().scale(), first_.where);
  if (!widened_ && outcome_ != Outcome::kSkip) {
    absl::StrAppendFormat(&story, " The batch fit at %.15g after %s.", scale_,
                          Count(overflows_, "replay"));
  }
  absl::StrAppendFormat(&story, " The lasting scale is %.15g.", ScalerAfter().scale());
  std::vector<v1::Event> events = {MakeEvent(v1::Event::OVERFLOWED, step, story)};
  if (outcome_ == Outcome::kSkip) {
    events.push_back(MakeEvent(v1::Event::BATCH_SKIPPED, step,
                               absl::StrCat("A batch was dropped before step ", step,
                                            ", as loss_scale.on_overflow is skip (",
                                            state_.skipped_steps() + 1, " so far).")));
  } else if (widened_ && outcome_ == Outcome::kUpdate) {
    events.push_back(MakeEvent(
        v1::Event::STEP_WIDENED, step,
        absl::StrCat("No scale could help step ", step, ", so it was redone in ", wide_, ".")));
  }
  return events;
}

int64_t WideMicroBatch(int64_t micro_batch, std::string_view wide) {
  return wide == "fp32" ? CeilDiv(micro_batch, 2) : micro_batch;
}

double ClipFactor(double norm, double limit) {
  return limit > 0 ? std::min(1.0, limit / (norm + 1e-6)) : 1;
}

v1::Event MakeEvent(v1::Event::Kind kind, int step, const std::string& message) {
  v1::Event event;
  event.set_kind(kind);
  event.set_step(step);
  event.set_message(message);
  return event;
}

}  // namespace ballast
