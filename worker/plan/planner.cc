#include "worker/plan/planner.h"

#include <limits>

#include "absl/strings/str_join.h"
#include "common/base/units.h"
#include "common/ipc/process.h"
#include "common/job/plan_child.h"
#include "common/job/records.h"
#include "common/job/run_length.h"
#include "common/job/schedule.h"
#include "common/job/spec.h"
#include "worker/plan/engine_choice.h"
#include "worker/plan/origin.h"
#include "worker/trainer/data/token_file.h"
#include "worker/trainer/memory/estimate.h"
#include "worker/trainer/model/bitsandbytes.h"
#include "worker/trainer/model/families/registry.h"
#include "worker/trainer/model/template_tokens.h"
#include "worker/trainer/model/weight_files.h"

namespace ballast {
namespace {

absl::Status InspectModel(const v1::PlanRequest& request, v1::ModelSource& source) {
  const v1::ModelSpec& spec = request.spec().model();
  RETURN_IF_ERROR(ReadModelConfigs(source));
  RETURN_IF_ERROR(StoredQuantization(source).status());
  // A job can be sized before its weights are fetched.
  if (request.check_only() && !HasWeightFiles(source.folder())) {
    source.set_weights_absent(spec.init() == "pretrained");
  }
  const absl::Status listed = ListWeightFiles(spec, source);
  // An unknown architecture says more than the weights that are missing for it.
  RETURN_IF_ERROR(ChooseEngine(request.spec(), source));
  ASSIGN_OR_RETURN(Model model, DescribeModel(spec, source));
  RETURN_IF_ERROR(listed);
  RETURN_IF_ERROR(WeightFiles::Open(source, model).status());
  return request.check_only() ? absl::OkStatus() : FingerprintWeightFiles(source);
}

absl::StatusOr<v1::Plan> Prepare(const v1::PlanRequest& request, const ProgressSink& progress) {
  v1::ModelSource source = request.previous().model();
  const std::string& engine = request.spec().training().engine();
  if (request.has_previous() && engine != "auto" && engine != EngineOf(source)) {
    RETURN_IF_ERROR(ChooseEngine(request.spec(), source));
  }
  v1::Plan plan;
  const auto take = [&](v1::PlanReport& report) -> absl::StatusOr<bool> {
    if (report.has_progress()) progress(report.progress());
    if (report.has_model() && !request.has_previous()) {
      source = report.model();
      RETURN_IF_ERROR(InspectModel(request, source));
    }
    if (report.has_plan()) plan = report.plan();
    return report.has_plan();
  };
  RETURN_IF_ERROR(AskChild({SiblingProgram("ballast-prepare")}, request, take));
  *plan.mutable_model() = source;
  return plan;
}

absl::Status CheckData(std::string_view field, const v1::TokenSet& set, const ModelConfig& config) {
  if (set.largest_id() >= config.vocabulary) {
    return Invalid(field, " has the token id ", set.largest_id(),
                   ", beyond the model's vocabulary of ", config.vocabulary,
                   ". Does data.tokenizer belong to this model?");
  }
  if (config.learns_positions && set.longest_row() > config.max_positions) {
    return Invalid(field, " has rows of ", set.longest_row(), " tokens, but the model has only ",
                   config.max_positions, " positions. Lower data.sequence_length.");
  }
  return TokenFile::Open(set).status();
}

absl::Status CheckPrompts(const v1::TrainingSpec& training, const v1::Prompts& prompts,
                          const ModelConfig& config) {
  for (int number = 1; const v1::Prompts::Prompt& prompt : prompts.prompts()) {
    const std::string which = absl::StrCat("training.samples: prompt ", number++);
    if (prompt.ids().empty() || std::ranges::max(prompt.ids()) >= config.vocabulary) {
      return Invalid(which, " has no tokens, or one beyond the model's vocabulary.");
    }
    if (config.learns_positions &&
        prompt.ids_size() + training.sample_tokens() > config.max_positions) {
      return Invalid(which, " has ", prompt.ids_size(),
                     " tokens, which with training.sample_tokens is more than the model's ",
                     config.max_positions, " positions.");
    }
  }
  return absl::OkStatus();
}

void WarnOfOddRates(const v1::OptimizerSpec& optimizer, int64_t steps, v1::Plan& plan) {
  if (const int64_t warmup = WarmupSteps(optimizer, steps); warmup >= steps) {
    plan.add_warnings(absl::StrCat("The warm-up takes ", Count(warmup, "step"),
                                   " and the job only ", steps,
                                   ", so the rate never reaches optimizer.learning_rate."));
  }
  if (optimizer.learning_rate() >= 0.1) {
    plan.add_warnings(absl::StrCat("optimizer.learning_rate is ", optimizer.learning_rate(),
                                   ". AdamW's usual rates are from 1e-5 to 1e-3."));
  }
}

absl::Status ChooseTrainedTokens(const v1::ModelSpec& spec, v1::Plan& plan) {
  ASSIGN_OR_RETURN(Model model, DescribeModel(spec, plan.model()));
  ASSIGN_OR_RETURN(const WeightFiles files, WeightFiles::Open(plan.model(), model));
  ASSIGN_OR_RETURN(const std::vector<int32_t> tokens, UnlearnedTokens(plan, model, files));
  plan.mutable_model()->mutable_trained_tokens()->Assign(tokens.begin(), tokens.end());
  ASSIGN_OR_RETURN(model, DescribeModel(spec, plan.model()));
  if (std::ranges::count(model.parameters, Parameter::Role::kTokenRows, &Parameter::role) > 0) {
    plan.add_warnings(absl::StrCat("The base has not learned ", Count(std::ssize(tokens), "token"),
                                   " of the template (", absl::StrJoin(tokens, ", "),
                                   "), so the adapter trains their rows too."));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::Plan> MakePlan(const v1::PlanRequest& request,
                                  const std::optional<v1::Manifest>& resumed,
                                  const ProgressSink& progress) {
  const v1::JobSpec& spec = request.spec();
  ASSIGN_OR_RETURN(v1::Plan plan,
                   request.has_origin() ? InheritPlan(request) : Prepare(request, progress));
  if (resumed) {
    *plan.mutable_model()->mutable_trained_tokens() = resumed->plan().model().trained_tokens();
  } else if (spec.model().has_lora() && !request.has_previous() && !request.has_origin()) {
    RETURN_IF_ERROR(ChooseTrainedTokens(spec.model(), plan));
  }
  ASSIGN_OR_RETURN(const Model model, DescribeModel(spec.model(), plan.model()));
  RETURN_IF_ERROR(CheckData("data.train", plan.train(), model.config));
  if (plan.has_validation()) {
    RETURN_IF_ERROR(CheckData("data.validation", plan.validation(), model.config));
  }
  const int64_t steps = TotalSteps(spec, plan.train().rows(), {});
  if (steps > std::numeric_limits<int32_t>::max()) {
    return Invalid("training.epochs makes ", steps, " steps, past the limit of 2^31 - 1.");
  }
  RETURN_IF_ERROR(CheckSchedule(spec.optimizer(), steps));
  plan.set_checkpoint_bytes(CheckpointBytes(model, spec));
  RETURN_IF_ERROR(CheckPrompts(spec.training(), plan.prompts(), model.config));
  if (request.has_origin()) return plan;
  WarnOfOddRates(spec.optimizer(), steps, plan);
  if (plan.train().longest_row() > model.config.max_positions) {
    plan.add_warnings(absl::StrCat("Rows have up to ", plan.train().longest_row(),
                                   " tokens, beyond the model's max_position_embeddings of ",
                                   model.config.max_positions, "."));
  }
  return plan;
}

}  // namespace ballast
