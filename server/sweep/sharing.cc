#include "server/sweep/sharing.h"

#include "common/job/abilities.h"
#include "common/job/run_length.h"
#include "common/job/schedule.h"
#include "common/job/spec_fields.h"
#include "google/protobuf/text_format.h"
#include "google/protobuf/util/message_differencer.h"

namespace ballast {

namespace {

// All that decides a step, but for its learning rate.
v1::JobSpec BesidesTheRate(const v1::JobSpec& spec) {
  v1::JobSpec part = StepSettingsOf(spec);
  *part.mutable_model() = spec.model();
  part.mutable_training()->clear_steps();
  part.mutable_training()->clear_epochs();
  if (spec.training().has_early_stopping())
    *part.mutable_training()->mutable_early_stopping() = spec.training().early_stopping();
  v1::OptimizerSpec& optimizer = *part.mutable_optimizer();
  optimizer.clear_schedule();
  optimizer.clear_warmup_steps();
  optimizer.clear_warmup_ratio();
  optimizer.clear_min_learning_rate_ratio();
  optimizer.clear_cycles();
  optimizer.clear_decay_steps();
  return part;
}

}  // namespace

std::string PreparationKey(const v1::JobSpec& spec) {
  if (!AbilitiesOf(spec).has_fixed_inputs || spec.checkpoint().has_resume_from()) return "";
  v1::JobSpec part;
  *part.mutable_model() = spec.model();
  if (spec.model().has_lora()) {
    v1::LoraSpec& lora = *part.mutable_model()->mutable_lora();
    lora.clear_rank();
    lora.clear_alpha();
    lora.clear_dropout();
  }
  *part.mutable_data() = spec.data();
  part.mutable_training()->set_engine(spec.training().engine());
  *part.mutable_training()->mutable_samples() = spec.training().samples();
  part.set_after(spec.after());
  // The text form sorts map keys, which the binary form does not.
  std::string text;
  std::ignore = google::protobuf::TextFormat::PrintToString(part, &text);
  return text;
}

int SharedSteps(const v1::JobSpec& a, const v1::JobSpec& b, const v1::Plan& plan) {
  if (!google::protobuf::util::MessageDifferencer::Equals(BesidesTheRate(a), BesidesTheRate(b)))
    return 0;
  const int64_t rows = plan.train().rows();
  const auto interval = [&](const v1::JobSpec& spec) {
    return EvaluationInterval(spec, rows, plan.validation().rows());
  };
  if (a.training().has_early_stopping() && interval(a) != interval(b)) return 0;
  const int64_t steps = StepsAtEqualRates(a.optimizer(), TotalSteps(a, rows, {}), b.optimizer(),
                                          TotalSteps(b, rows, {}));
  // One step is not worth a save and a restart.
  return steps > 1 ? static_cast<int>(std::min<int64_t>(steps, INT32_MAX)) : 0;
}

}  // namespace ballast
