#include "worker/plan/planner.h"

#include <limits>
#include <ranges>

#include "absl/strings/str_join.h"
#include "common/base/units.h"
#include "common/checkpoint/snapshot_slot.h"
#include "common/ipc/process.h"
#include "common/job/plan_child.h"
#include "common/job/records.h"
#include "common/job/spec.h"
#include "common/machine/gpus.h"
#include "common/machine/machine.h"
#include "worker/plan/engine_choice.h"
#include "worker/trainer/data/token_file.h"
#include "worker/trainer/device/capability.h"
#include "worker/trainer/kernels/choices.h"
#include "worker/trainer/memory/estimate.h"
#include "worker/trainer/model/families/registry.h"
#include "worker/trainer/model/template_tokens.h"
#include "worker/trainer/model/weight_files.h"
#include "worker/trainer/optim/schedule.h"

namespace ballast {
namespace {

absl::StatusOr<Model> OpenModel(const v1::ModelSpec& spec, const v1::ModelSource& source) {
  ASSIGN_OR_RETURN(Model model, DescribeModel(spec, source));
  RETURN_IF_ERROR(WeightFiles::Open(source, model).status());
  return model;
}

absl::Status InspectModel(const v1::PlanRequest& request, v1::ModelSource& source) {
  const v1::ModelSpec& spec = request.spec().model();
  RETURN_IF_ERROR(ReadModelConfigs(source));
  // A job can be sized before its weights are fetched.
  if (request.check_only() && !HasWeightFiles(source.folder())) {
    source.set_weights_absent(spec.init() == "pretrained");
  }
  const absl::Status listed = ListWeightFiles(spec, source);
  // An unknown architecture says more than the weights that are missing for it.
  RETURN_IF_ERROR(ChooseEngine(request.spec(), source));
  RETURN_IF_ERROR(DescribeModel(spec, source).status());
  RETURN_IF_ERROR(listed);
  RETURN_IF_ERROR(OpenModel(spec, source).status());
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

// As if all ranks ran on this machine, under an agent with no flags.
void SizeSnapshots(bool on_cuda, v1::CheckResult& result) {
  const v1::JobSpec& spec = result.spec();
  const int ranks = spec.resources().ranks();
  result.set_snapshot_budget_bytes(DefaultSnapshotBytes(MachineMemoryBytes(), on_cuda));
  if (!spec.checkpoint().snapshots()) return;
  result.set_snapshot_bytes(ranks * SnapshotBytesPerRank(result.checkpoint_bytes(), ranks));
  if (result.snapshot_bytes() <= result.snapshot_budget_bytes()) return;
  result.add_warnings(NoSnapshots(
      absl::StrCat("they need ", FormatBytes(result.snapshot_bytes()), ", and this machine allows ",
                   FormatBytes(result.snapshot_budget_bytes()),
                   " unless the agent's --snapshot-memory says otherwise"),
      spec.checkpoint()));
}

}  // namespace

absl::StatusOr<v1::Plan> MakePlan(const v1::PlanRequest& request,
                                  const std::optional<v1::Manifest>& resumed,
                                  const ProgressSink& progress) {
  const v1::JobSpec& spec = request.spec();
  ASSIGN_OR_RETURN(v1::Plan plan, Prepare(request, progress));
  if (resumed) {
    *plan.mutable_model()->mutable_trained_tokens() = resumed->plan().model().trained_tokens();
  } else if (spec.model().has_lora() && !request.has_previous()) {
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
  if (plan.train().longest_row() > model.config.max_positions) {
    plan.add_warnings(absl::StrCat("Rows have up to ", plan.train().longest_row(),
                                   " tokens, beyond the model's max_position_embeddings of ",
                                   model.config.max_positions, "."));
  }
  return plan;
}

absl::StatusOr<v1::CheckResult> CheckPlan(const v1::JobSpec& spec, const v1::Plan& plan) {
  ASSIGN_OR_RETURN(const Model model, OpenModel(spec.model(), plan.model()));
  const v1::DeviceList found = spec.resources().device() == "cpu" ? v1::DeviceList() : FindGpus();
  const bool on_cuda = !found.gpus().empty() || spec.resources().device() == "cuda";
  // The ranks do what all of their cards can. With none here, they are taken to be recent.
  int capability = on_cuda ? 90 : 0;
  int64_t gpu_bytes = found.gpus().empty() ? 0 : INT64_MAX;
  for (const v1::Gpu& gpu : found.gpus() | std::views::take(spec.resources().ranks())) {
    capability = std::min(capability, gpu.compute_capability());
    gpu_bytes = std::min(gpu_bytes, gpu.memory_bytes());
  }
  const int64_t slot_bytes =
      MachineMemoryBytes() / std::max(DefaultCpuSlots(), spec.resources().ranks());
  const int64_t budget = MemoryBudget(spec, on_cuda, on_cuda ? gpu_bytes : slot_bytes);
  const Workload work{model, spec, plan, capability};
  const v1::Layout layout = ChooseLayout(work, budget);

  v1::CheckResult result;
  *result.mutable_spec() = spec;
  result.mutable_spec()->mutable_resources()->set_device(layout.device());
  result.mutable_spec()->mutable_training()->set_micro_batch_size(layout.micro_batch_size());
  result.mutable_spec()->mutable_training()->set_sharding(layout.sharding());
  result.mutable_spec()->mutable_training()->set_engine(EngineOf(plan.model()));
  result.set_engine_reason(plan.model().engine_reason());
  if (!plan.model().revision().empty()) {
    result.mutable_spec()->mutable_model()->set_revision(plan.model().revision());
  }
  result.set_parameters(model.CountParameters(false));
  result.set_trainable_parameters(model.CountParameters(true));
  const v1::TokenSet& train = plan.train();
  *result.mutable_train() = train;
  if (plan.has_validation()) *result.mutable_validation() = plan.validation();
  result.set_total_steps(static_cast<int32_t>(TotalSteps(spec, train.rows(), {})));
  result.set_tokens_per_step(std::min<int64_t>(spec.training().batch_size(), train.rows()) *
                             train.tokens() / train.rows());
  result.set_memory_per_rank_bytes(EstimatePeakBytes(work, layout));
  result.set_memory_budget_bytes(budget);
  result.set_checkpoint_bytes(plan.checkpoint_bytes());
  *result.mutable_sample() = plan.sample();
  *result.mutable_warnings() = plan.warnings();
  result.mutable_warnings()->MergeFrom(found.problems());
  if (on_cuda && spec.training().precision() == "bf16" && !IsAmpereOrLater(capability)) {
    result.add_warnings("training.precision is bf16, which a GPU here lacks. Use fp16.");
  }
  SizeSnapshots(on_cuda, result);
  if (plan.model().weights_absent()) {
    result.add_warnings("The model's weights are not here, so only its config was checked.");
  }
  if (budget == 0) {
    result.add_warnings(
        "There is no GPU here to size the job for, so the smallest layout is shown. Set "
        "resources.memory_per_rank to see what a GPU would get.");
  } else if (result.memory_per_rank_bytes() > budget) {
    result.add_warnings(absl::StrCat(
        "A rank needs about ", FormatBytes(result.memory_per_rank_bytes()), " and can count on ",
        FormatBytes(budget),
        ". Try more ranks, a smaller micro-batch, training.recompute_activations, adamw_8bit or "
        "LoRA."));
  }
  return result;
}

}  // namespace ballast
