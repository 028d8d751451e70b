#include "worker/trainer/engine/agreement.h"

#include <algorithm>

#include "common/base/units.h"
#include "common/job/memory_advice.h"
#include "worker/trainer/format/scalar_type.h"
#include "worker/trainer/kernels/self_check.h"
#include "worker/trainer/memory/remedies.h"

namespace ballast {
namespace {

int64_t Least(int64_t mine, Collectives& ranks) {
  return static_cast<int64_t>(
      std::ranges::min(ranks.Exchange({static_cast<double>(mine)})).front());
}

v1::Layout FirstLayout(const Workload& work, const Budget& budget, const Budget& left,
                       AgentLink& agent) {
  v1::Layout layout = ChooseLayout(work, left);
  if (!IsCrowded(left.device_bytes, budget.device_bytes)) return layout;
  const v1::Layout roomy = ChooseLayout(work, budget);
  const std::string changes = LayoutChanges(roomy, layout);
  if (changes.empty()) return layout;
  *layout.mutable_crowded()->mutable_before() = roomy;
  layout.mutable_crowded()->set_room_bytes(left.device_bytes);
  agent.Announce(
      v1::Event::WARNING, 0,
      absl::StrCat("Another process leaves a rank only ", FormatBytes(left.device_bytes),
                   " of its GPU, so until that changes the job runs with ", changes, "."));
  return layout;
}

}  // namespace

v1::Assignment AgreeOnDevices(v1::Assignment job, Device& device, Collectives& ranks,
                              AgentLink& agent) {
  if (device.get().is_cpu()) return job;
  device.LimitCapability(static_cast<int>(Least(device.compute_capability(), ranks)));
  v1::TrainingSpec& training = *job.mutable_spec()->mutable_training();
  if (training.kernels() != "auto") return job;
  const std::vector<std::string> faults = ranks.ExchangeText(
      CheckFusedKernels(device.get(), ToScalarType(DTypeOfPrecision(training.precision()))));
  const auto fault = std::ranges::find_if_not(faults, &std::string::empty);
  if (fault == faults.end()) return job;
  training.set_kernels("libtorch");
  agent.Announce(v1::Event::WARNING, 0,
                 absl::StrCat("The fused kernels failed their self-check on the GPU of rank ",
                              fault - faults.begin(), ": ", *fault,
                              ". This attempt uses LibTorch's, which are slower."));
  return job;
}

int AgreeOnThreads(const v1::RankCommand::Start& start, const Device& device, Collectives& ranks) {
  // More gain little, and jobs that share the node would crowd each other.
  constexpr int kMostThreads = 16;
  const v1::Assignment& job = start.assignment();
  if (job.layout().threads() > 0) return job.layout().threads();
  if (job.spec().resources().has_threads_per_rank())
    return job.spec().resources().threads_per_rank();
  if (!device.get().is_cpu()) return 1;
  return static_cast<int>(Least(std::clamp(start.cores(), 1, kMostThreads), ranks));
}

Budget AgreeOnBudget(const v1::JobSpec& spec, const Device& device, Collectives& ranks) {
  return {.device_bytes =
              Least(MemoryBudget(spec, !device.get().is_cpu(), device.memory_bytes()), ranks),
          .host_bytes = Least(device.host_memory_bytes(), ranks)};
}

v1::Sizing AgreeOnSizing(const Workload& work, const v1::Layout& layout, const Budget& budget,
                         const Device& device, Collectives& ranks, AgentLink& agent) {
  Budget left = budget;
  left.device_bytes =
      Least(std::min(std::max<int64_t>(device.free_bytes(), 1), budget.device_bytes), ranks);
  v1::Layout chosen = layout;
  if (layout.micro_batch_size() == 0) {
    chosen = FirstLayout(work, budget, left, agent);
    const auto keep = [&](v1::Layout& each) {
      each.set_snapshots_off(layout.snapshots_off());
      each.set_threads(layout.threads());
    };
    keep(chosen);
    if (chosen.has_crowded()) keep(*chosen.mutable_crowded()->mutable_before());
  }
  v1::Sizing sizing = SizeUp(work, chosen, budget);
  int64_t least = sizing.present().bytes();
  for (const v1::Sizing::Estimate& each : sizing.fallbacks()) least = std::min(least, each.bytes());
  // They take a while to find, and most jobs are nowhere near needing them.
  if (2 * least > left.device_bytes) *sizing.mutable_remedies() = FindRemedies(work, left);
  return sizing;
}

}  // namespace ballast
