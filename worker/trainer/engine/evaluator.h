// Measures the model on the validation rows, and has it complete the prompts.
#pragma once

#include <optional>

#include "common/data/vocabulary.h"
#include "worker/trainer/engine/stepper.h"

namespace ballast {

class Evaluator {
 public:
  // None if the job has neither validation rows nor prompts.
  static absl::StatusOr<std::optional<Evaluator>> Open(const v1::Assignment& job);

  // Collective. It leaves no trace on training. What is not finite is left out.
  absl::StatusOr<v1::Evaluation> Run(int step, Stepper& stepper, Collectives& ranks) const;

 private:
  explicit Evaluator(const v1::Assignment& job) : job_(&job) {}

  absl::Status Measure(Stepper& stepper, v1::Evaluation& evaluation) const;
  absl::Status Complete(Stepper& stepper, Collectives& ranks, v1::Evaluation& evaluation) const;

  const v1::Assignment* job_;
  std::optional<TokenFile> validation_;
  Vocabulary vocabulary_;
};

}  // namespace ballast
