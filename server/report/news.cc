#include "server/report/news.h"

#include "common/job/records.h"
#include "common/job/spec.h"
#include "common/job/spec_fields.h"

namespace ballast {

namespace {

constexpr int kMostSteps = 1000;
constexpr int kMostEvaluations = 10;

// A tracker cannot take a step back. One that a restart does again comes out the same.
int LastSettledStep(Store& store, const v1::Job& job) {
  if (IsStopped(job.state())) return job.step();
  // An evaluation may yet be added to the newest.
  if (job.spec().recovery().on_divergence() != "rollback") return job.step() - 1;
  const std::vector<StoredCheckpoint> oldest = store.ListCheckpoints(job.id(), 0, 1);
  return std::min(job.step() - 1, oldest.empty() ? 0 : oldest.front().checkpoint.step());
}

}  // namespace

v1::Delivery NewsOf(Store& store, const v1::JobRecord& record, int after_step) {
  const v1::Job& job = record.job();
  v1::Delivery delivery;
  delivery.set_after_step(after_step);
  const int settled = LastSettledStep(store, job);
  int last = settled;
  if (settled > after_step) {
    const std::vector<v1::Evaluation> evaluations =
        store.ListEvaluations(job.id(), after_step + 1, kMostEvaluations);
    const std::vector<v1::Step> steps = store.ListSteps(job.id(), after_step, kMostSteps);
    if (evaluations.size() == kMostEvaluations) last = std::min(last, evaluations.back().step());
    if (steps.size() == kMostSteps) last = std::min(last, steps.back().step());
    for (const v1::Evaluation& each : evaluations) {
      if (each.step() <= last) *delivery.add_evaluations() = each;
    }
    for (const v1::Step& each : steps) {
      if (each.step() <= last) *delivery.add_steps() = each;
    }
  }
  delivery.set_is_last(IsStopped(job.state()) && last == settled);
  v1::Job& shown = *delivery.mutable_job() = job;
  shown.clear_attempts();
  HideSecrets(*shown.mutable_spec());
  for (const auto& [field, value] : FieldsOf(shown.spec()))
    (*delivery.mutable_settings())[field] = value;
  return delivery;
}

int LastStepIn(const v1::Delivery& delivery) {
  return std::max({delivery.after_step(),
                   delivery.steps().empty() ? -1 : delivery.steps().rbegin()->step(),
                   delivery.evaluations().empty() ? -1 : delivery.evaluations().rbegin()->step()});
}

}  // namespace ballast
