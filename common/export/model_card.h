#pragma once

#include <string>

#include "ballast/v1/records.pb.h"

namespace ballast {

struct ExportedModel {
  // The evaluation of the step that was exported; if there was none, only its step.
  v1::Evaluation evaluation;
  v1::Evaluation baseline;
  bool is_adapter = false;
  bool is_gguf = false;
};

// A README.md as the Hugging Face hub reads it. It gets passed around, so it has no secret, and
// names files without their folders.
std::string ModelCard(v1::Job job, const ExportedModel& model);

}  // namespace ballast
