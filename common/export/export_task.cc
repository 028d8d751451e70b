#include "common/export/export_task.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/export/model_card.h"
#include "common/job/abilities.h"
#include "common/job/spec.h"

namespace ballast {
namespace {

absl::Status CheckIsOneOf(std::string_view flag, const std::string& value,
                          std::initializer_list<std::string_view> known) {
  if (value.empty() || std::ranges::count(known, value) > 0) return absl::OkStatus();
  return Invalid(flag, " must be one of ", absl::StrJoin(known, ", "), ".");
}

absl::Status CheckOptions(const v1::Job& job, const v1::ExportOptions& options) {
  RETURN_IF_ERROR(CheckIsOneOf("--format", options.format(), {"safetensors", "gguf"}));
  RETURN_IF_ERROR(
      CheckIsOneOf("--dtype", options.dtype(), {"auto", "fp32", "bf16", "fp16", "q8_0"}));
  RETURN_IF_ERROR(CheckIsOneOf("--merge-base", options.merge_base(), {"quantized", "original"}));
  if (options.has_step() && options.best()) return Invalid("--best excludes --step.");
  if (!AbilitiesOf(job.spec()).exports) {
    if (options.merge()) return Invalid("--merge is for LoRA, and ", job.id(), " ran a command.");
    if (IsGguf(options))
      return Invalid("--format gguf is for Ballast's own trainer, and ", job.id(),
                     " ran a command.");
  }
  if (options.merge() && !HasAdapter(job))
    return Invalid("--merge is for LoRA, and ", job.id(), " trained the whole model.");
  if (!options.merge_base().empty() && !(HasAdapter(job) && IsWholeModel(job, options)))
    return Invalid("--merge-base requires --merge.");
  if (options.dtype() == "q8_0" && !IsGguf(options))
    return Invalid("--dtype q8_0 requires --format gguf.");
  return absl::OkStatus();
}

std::string HowToMakeAgain(const v1::Job& job, int step) {
  if (!AbilitiesOf(job.spec()).has_fixed_inputs || step < 1 || step > job.step()) return "";
  return absl::StrFormat(
      " `ballast fork %s --step %d --set training.steps=%d` makes step %d again.", job.id(), step,
      step, step);
}

absl::StatusOr<v1::Checkpoint> Choose(const v1::Job& job, std::vector<v1::Checkpoint> all,
                                      const v1::ExportOptions& options) {
  std::erase_if(all, [](const auto& each) { return each.state() != v1::Checkpoint::COMMITTED; });
  if (all.empty()) return Invalid(job.id(), " has no checkpoint to export.");
  if (options.best()) {
    std::erase_if(all, [](const auto& each) { return !each.has_validation_loss(); });
    if (all.empty()) return Invalid("--best: no checkpoint of ", job.id(), " was evaluated.");
    return std::ranges::min(all, {}, &v1::Checkpoint::validation_loss);
  }
  const int step = options.has_step() ? options.step() : all.back().step();
  const auto found = std::ranges::find(all, step, &v1::Checkpoint::step);
  if (found != all.end()) return *found;
  return Invalid(
      "--step: ", job.id(), " has checkpoints only of step ",
      absl::StrJoin(all, ", ",
                    [](std::string* out, const auto& each) { absl::StrAppend(out, each.step()); }),
      ".", HowToMakeAgain(job, step));
}

// A step that was better may not have been kept.
absl::Status CheckIsBest(const v1::Job& job, const v1::Checkpoint& chosen) {
  const v1::Results& results = job.results();
  if (!results.has_best_validation_loss() ||
      results.best_validation_loss() >= chosen.validation_loss())
    return absl::OkStatus();
  return Invalid(absl::StrFormat(
      "--best: step %d had the lowest validation loss, %.4f, and has no checkpoint "
      "(checkpoint.keep_best is %d). The best that has one is --step %d, with %.4f.%s",
      results.best_step(), results.best_validation_loss(), job.spec().checkpoint().keep_best(),
      chosen.step(), chosen.validation_loss(), HowToMakeAgain(job, results.best_step())));
}

std::string CardOf(const v1::ExportTask& task, const FindEvaluation& find_evaluation) {
  const v1::Checkpoint& checkpoint = task.checkpoint();
  v1::Evaluation bare;
  bare.set_step(checkpoint.step());
  if (checkpoint.has_validation_loss()) bare.set_loss(checkpoint.validation_loss());
  const bool has_baseline = task.job().results().has_baseline_validation_loss();
  return ModelCard(
      task.job(),
      {.evaluation = find_evaluation(checkpoint.step()).value_or(bare),
       .baseline = (has_baseline ? find_evaluation(0) : std::nullopt).value_or(v1::Evaluation()),
       .is_adapter = !IsWholeModel(task.job(), task.options()),
       .is_gguf = IsGguf(task.options())});
}

}  // namespace

absl::StatusOr<v1::ExportTask> PlanExport(v1::Job job, std::vector<v1::Checkpoint> checkpoints,
                                          v1::ExportOptions options,
                                          const FindEvaluation& find_evaluation) {
  RETURN_IF_ERROR(CheckOptions(job, options));
  const bool is_model = AbilitiesOf(job.spec()).exports;
  v1::ExportTask task;
  if (is_model || !checkpoints.empty() || options.has_step() || options.best()) {
    ASSIGN_OR_RETURN(*task.mutable_checkpoint(), Choose(job, std::move(checkpoints), options));
    if (options.best()) RETURN_IF_ERROR(CheckIsBest(job, task.checkpoint()));
    options.set_step(task.checkpoint().step());
    options.clear_best();
  }
  if (options.format().empty()) options.set_format("safetensors");
  if (options.dtype().empty()) options.set_dtype("auto");
  *task.mutable_options() = std::move(options);
  *task.mutable_job() = std::move(job);
  if (is_model) task.set_model_card(CardOf(task, find_evaluation));
  task.mutable_job()->clear_attempts();
  HideSecrets(*task.mutable_job()->mutable_spec());
  return task;
}

}  // namespace ballast
