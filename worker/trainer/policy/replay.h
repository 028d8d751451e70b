// What follows each run of a batch: an update, a replay at a lower scale or in a wider type, a
// skip, or a divergence. Pure, like all of this folder. ballast.train has the same rules, and
// tests/step_rules.json holds both to them.
#pragma once

#include <string>
#include <vector>

#include "ballast/v1/spec.pb.h"
#include "ballast/v1/state.pb.h"

namespace ballast {

// Of one forward and backward pass over a batch. Every rank has the same.
struct Verdict {
  enum class Kind : uint8_t {
    kFinite,
    // The forward pass was finite, so a lower scale may help.
    kBadGradient,
    kBadForward,
  };

  Kind kind = Kind::kFinite;
  // The mean over the batch's targets.
  double loss = 0;
  // Of the gradients as they lie in the shards, still scaled.
  double gradient_norm = 0;
  // The first tensor that was not finite, and on which rank.
  std::string where;
};

// The runs of the batch that follows `state`. Both arguments must outlive it, unchanged.
class Replays {
 public:
  enum class Outcome : uint8_t { kRun, kUpdate, kSkip, kDiverged };

  // `wide` is the precision of a batch that fits in fp16 at no scale.
  Replays(const v1::JobSpec& spec, const v1::TrainState& state, std::string_view wide)
      : spec_(spec), state_(state), wide_(wide), scale_(state.scaler().scale()) {}

  // While it is kRun, run the batch as the next two say, and call Take.
  Outcome outcome() const { return outcome_; }
  double scale() const { return scale_; }
  bool widened() const { return widened_; }
  void Take(const Verdict& verdict);

  const Verdict& last() const { return last_; }
  int overflows() const { return overflows_; }
  // For kDiverged: why.
  std::string Divergence() const;
  v1::Scaler ScalerAfter() const;
  std::vector<v1::Event> Events() const;

 private:
  std::string_view precision() const { return widened_ ? wide_ : spec_.training().precision(); }

  const v1::JobSpec& spec_;
  const v1::TrainState& state_;
  std::string_view wide_;
  Outcome outcome_ = Outcome::kRun;
  double scale_;
  bool widened_ = false;
  int overflows_ = 0;
  Verdict first_;
  Verdict last_;
};

// Activations twice as wide must still fit.
int64_t WideMicroBatch(int64_t micro_batch, std::string_view wide);

// What gradients of that norm are multiplied by. A limit of 0 is none.
double ClipFactor(double norm, double limit);

v1::Event MakeEvent(v1::Event::Kind kind, int step, const std::string& message);

}  // namespace ballast
