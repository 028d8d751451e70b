#include "worker/plan/check.h"

#include <algorithm>
#include <ranges>

#include "common/base/units.h"
#include "common/checkpoint/snapshot_slot.h"
#include "common/job/memory_advice.h"
#include "common/job/records.h"
#include "common/job/run_length.h"
#include "common/job/spec.h"
#include "common/machine/gpus.h"
#include "common/machine/machine.h"
#include "worker/trainer/device/capability.h"
#include "worker/trainer/memory/remedies.h"
#include "worker/trainer/model/families/registry.h"
#include "worker/trainer/model/weight_files.h"

namespace ballast {
namespace {

// It has all the ranks, under an agent with no flags.
struct Machine {
  // The least of its cards'; 0 on CPUs.
  int capability = 0;
  // 0 if unknown.
  int64_t memory_bytes = 0;
  Budget budget;
};

Machine FindMachine(const v1::PlanRequest& request, v1::CheckResult& result) {
  const v1::ResourceSpec& resources = request.spec().resources();
  v1::DeviceList found;
  if (request.has_card()) {
    *found.add_gpus() = *result.mutable_card() = request.card();
  } else if (resources.device() != "cpu") {
    found = FindGpus();
  }
  result.mutable_warnings()->MergeFrom(found.problems());
  Machine machine;
  machine.memory_bytes = request.has_card() || request.host_memory_bytes() > 0
                             ? request.host_memory_bytes()
                             : MachineMemoryBytes();
  if (found.gpus().empty() && resources.device() != "cuda") {
    const int64_t slot = machine.memory_bytes / std::max(DefaultCpuSlots(), resources.ranks());
    machine.budget.device_bytes = MemoryBudget(request.spec(), /*on_cuda=*/false, slot);
    return machine;
  }
  // The ranks do what all of their cards can. With none here, they are taken to be recent.
  machine.capability = 90;
  int64_t gpu_bytes = found.gpus().empty() ? 0 : INT64_MAX;
  for (const v1::Gpu& gpu : found.gpus() | std::views::take(resources.ranks())) {
    machine.capability = std::min(machine.capability, gpu.compute_capability());
    gpu_bytes = std::min(gpu_bytes, gpu.memory_bytes());
  }
  machine.budget = {.device_bytes = MemoryBudget(request.spec(), /*on_cuda=*/true, gpu_bytes),
                    .host_bytes = OffloadBytes(machine.memory_bytes) /
                                  std::max(found.gpus_size(), resources.ranks())};
  return machine;
}

void FillInSpec(const Workload& work, const v1::Layout& layout, v1::JobSpec& spec) {
  spec.mutable_resources()->set_device(layout.device());
  v1::TrainingSpec& training = *spec.mutable_training();
  if (work.plan.has_validation() || work.plan.has_prompts()) {
    training.set_evaluate_every(static_cast<int32_t>(
        EvaluationInterval(spec, work.plan.train().rows(), work.plan.validation().rows())));
  }
  const auto pin = [&](auto& source) {
    if (source.has_dataset())
      source.set_revision(work.plan.dataset_revisions().at(source.dataset()));
  };
  pin(*spec.mutable_data());
  for (auto& [name, source] : *spec.mutable_data()->mutable_sources()) pin(source);
  training.set_micro_batch_size(layout.micro_batch_size());
  training.set_sharding(layout.sharding());
  training.set_recompute_activations(layout.recompute_activations());
  training.set_offload(OffloadOf(layout));
  training.set_engine(EngineOf(work.plan.model()));
  if (work.model.IsQuantized()) spec.mutable_model()->set_quantize("nf4");
  if (!work.plan.model().revision().empty()) {
    spec.mutable_model()->set_revision(work.plan.model().revision());
  }
}

void SizeMemory(const Workload& work, const v1::Layout& layout, const Budget& budget,
                v1::CheckResult& result) {
  const v1::Sizing::Estimate first = EstimateOf(work, layout);
  result.set_memory_per_rank_bytes(first.bytes());
  result.set_memory_budget_bytes(budget.device_bytes);
  result.set_host_memory_per_rank_bytes(first.host_bytes());
  result.set_host_memory_budget_bytes(budget.host_bytes);
  if (budget.device_bytes == 0) {
    result.add_warnings("There is no GPU here to size the job for. Name one with --card.");
    return;
  }
  result.set_fits(true);
  if (budget.Holds(first)) return;
  const v1::Sizing sizing = SizeUp(work, layout, budget);
  const auto fallback = std::ranges::find_if(
      sizing.fallbacks(), [&](const v1::Sizing::Estimate& each) { return budget.Holds(each); });
  if (fallback == sizing.fallbacks().end()) {
    result.set_fits(false);
    *result.mutable_remedies() = FindRemedies(work, budget);
    return;
  }
  result.add_warnings(absl::StrCat("A rank needs about ", FormatBytes(first.bytes()),
                                   " and can count on ", FormatBytes(budget.device_bytes),
                                   ". If it runs out, it restarts with ",
                                   LayoutChanges(layout, fallback->layout()),
                                   ". Leave training.micro_batch_size out to avoid that."));
}

void SizeSnapshots(const Machine& machine, const v1::Plan& plan, v1::CheckResult& result) {
  const v1::JobSpec& spec = result.spec();
  const int ranks = spec.resources().ranks();
  result.set_snapshot_budget_bytes(
      DefaultSnapshotBytes(machine.memory_bytes, machine.capability > 0));
  if (!spec.checkpoint().snapshots()) return;
  result.set_snapshot_bytes(ranks * SnapshotBytesPerRank(plan.checkpoint_bytes(), ranks));
  if (machine.memory_bytes == 0) return;
  std::string why = WhyNoRoomForSnapshots(plan, ranks, result.host_memory_per_rank_bytes(),
                                          /*in_place=*/true, machine.budget);
  if (result.snapshot_bytes() > result.snapshot_budget_bytes()) {
    why = absl::StrCat("they need ", FormatBytes(result.snapshot_bytes()),
                       ", and this machine allows ", FormatBytes(result.snapshot_budget_bytes()),
                       " unless the agent's --snapshot-memory says otherwise");
  }
  if (!why.empty()) result.add_warnings(NoSnapshots(why, spec.checkpoint()));
}

}  // namespace

absl::StatusOr<v1::CheckResult> CheckPlan(const v1::PlanRequest& request, const v1::Plan& plan) {
  const v1::JobSpec& spec = request.spec();
  ASSIGN_OR_RETURN(Model model, DescribeModel(spec.model(), plan.model()));
  RETURN_IF_ERROR(WeightFiles::Open(plan.model(), model).status());
  v1::CheckResult result;
  *result.mutable_warnings() = plan.warnings();
  const Machine machine = FindMachine(request, result);
  const Workload work{model, spec, plan, machine.capability};
  const v1::Layout layout = ChooseLayout(work, machine.budget);

  FillInSpec(work, layout, *result.mutable_spec() = spec);
  result.set_engine_reason(plan.model().engine_reason());
  result.set_parameters(model.CountParameters(false));
  result.set_trainable_parameters(model.CountParameters(true));
  const v1::TokenSet& train = plan.train();
  *result.mutable_train() = train;
  if (plan.has_validation()) *result.mutable_validation() = plan.validation();
  result.set_total_steps(static_cast<int32_t>(TotalSteps(spec, train.rows(), {})));
  result.set_tokens_per_step(std::min<int64_t>(spec.training().batch_size(), train.rows()) *
                             train.tokens() / train.rows());
  result.set_checkpoint_bytes(plan.checkpoint_bytes());
  *result.mutable_sample() = plan.sample();
  if (machine.capability > 0 && spec.training().precision() == "bf16" &&
      !IsAmpereOrLater(machine.capability)) {
    result.add_warnings(absl::StrCat("training.precision is bf16, which ",
                                     request.has_card() ? "that card" : "a GPU here",
                                     " lacks. Use fp16."));
  }
  SizeMemory(work, layout, machine.budget, result);
  SizeSnapshots(machine, plan, result);
  if (plan.model().weights_absent()) {
    result.add_warnings("The model's weights are not here, so only its config was checked.");
  }
  return result;
}

}  // namespace ballast
