#include "worker/trainer/engine/agreement.h"

#include <algorithm>

#include "worker/trainer/format/scalar_type.h"
#include "worker/trainer/kernels/self_check.h"
#include "worker/trainer/memory/estimate.h"

namespace ballast {
namespace {

int64_t Least(int64_t mine, Collectives& ranks) {
  return static_cast<int64_t>(
      std::ranges::min(ranks.Exchange({static_cast<double>(mine)})).front());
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

v1::Layout AgreeOnLayout(const Model& model, const v1::Assignment& job, const Device& device,
                         Collectives& ranks) {
  if (job.layout().micro_batch_size() > 0) return job.layout();
  const int64_t budget = MemoryBudget(job.spec(), !device.get().is_cpu(), device.memory_bytes());
  v1::Layout layout = ChooseLayout({model, job.spec(), job.plan(), device.compute_capability()},
                                   Least(std::min(budget, device.free_bytes()), ranks));
  layout.set_snapshots_off(job.layout().snapshots_off());
  return layout;
}

}  // namespace ballast
