#include "server/metrics/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/text_serializer.h>

#include "common/units.h"

namespace ballast {
namespace {

prometheus::Histogram& AddHistogram(prometheus::Registry& registry, const char* name,
                                    const char* help) {
  const prometheus::Histogram::BucketBoundaries seconds = {0.01, 0.03, 0.1, 0.3, 1,   3,
                                                           10,   30,   100, 300, 1000};
  return prometheus::BuildHistogram().Name(name).Help(help).Register(registry).Add({}, seconds);
}

// One scrape's gauges and counters.
class Page {
 public:
  void Gauge(const char* name, const char* help, const prometheus::Labels& labels, double value) {
    prometheus::BuildGauge().Name(name).Help(help).Register(registry_).Add(labels).Set(value);
  }
  void Counter(const char* name, const char* help, const prometheus::Labels& labels,
               int64_t value) {
    auto& family = prometheus::BuildCounter().Name(name).Help(help).Register(registry_);
    family.Add(labels).Increment(static_cast<double>(value));
  }
  std::vector<prometheus::MetricFamily> Collect() const { return registry_.Collect(); }

 private:
  prometheus::Registry registry_;
};

void AddJob(const v1::JobRecord& record, Page& page) {
  const v1::Job& job = record.job();
  const prometheus::Labels id = {{"job_id", job.id()}};
  page.Gauge("ballast_job_info", "Always 1; joins a job's name and user to its id.",
             {{"job_id", job.id()}, {"name", job.name()}, {"user", job.user()}}, 1);
  page.Gauge("ballast_job_step", "Updates applied.", id, job.step());
  page.Gauge("ballast_job_planned_steps", "The step at which the job will end.", id,
             job.total_steps());
  page.Gauge("ballast_job_goodput_ratio", "Time on kept steps over time spent training.", id,
             job.goodput());
  if (record.has_last_step()) {
    const v1::Step& step = record.last_step();
    page.Gauge("ballast_job_loss", "The last step's loss, in nats per token.", id, step.loss());
    page.Gauge("ballast_job_grad_norm", "The last step's gradient norm, before clipping.", id,
               step.grad_norm());
    page.Gauge("ballast_job_learning_rate", "The last step's learning rate.", id,
               step.learning_rate());
  }
  if (record.has_validation_loss()) {
    page.Gauge("ballast_job_validation_loss", "The last evaluation's loss.", id,
               record.validation_loss());
  }
  if (record.state().has_scaler()) {
    page.Gauge("ballast_job_loss_scale", "The lasting loss scale; 1 outside fp16.", id,
               record.state().scaler().scale());
  }
  if (record.has_last_checkpoint_time()) {
    page.Gauge("ballast_job_last_checkpoint_timestamp_seconds",
               "When the newest checkpoint was written.", id,
               absl::ToDoubleSeconds(FromProto(record.last_checkpoint_time()) - absl::UnixEpoch()));
  }

  const v1::JobRecord::Highest& highest = record.highest();
  page.Counter("ballast_job_overflows_total", "Tries whose gradients were not finite.", id,
               highest.overflows());
  page.Counter("ballast_job_skipped_steps_total", "Batches given up without an update.", id,
               highest.skipped_steps());
  page.Counter("ballast_job_widened_steps_total", "fp16 steps redone in a wider type.", id,
               highest.widened_steps());
  page.Counter("ballast_job_tokens_total", "Target tokens learned from.", id,
               highest.target_tokens());
  for (const auto cause : {v1::Attempt::CRASH, v1::Attempt::OUT_OF_MEMORY, v1::Attempt::HANG,
                           v1::Attempt::NODE_LOST, v1::Attempt::DIVERGED, v1::Attempt::STORAGE}) {
    const std::string name(v1::Attempt::Cause_Name(cause));
    const auto found = record.restarts_by_cause().find(name);
    page.Counter("ballast_job_restarts_total", "Automatic restarts, by cause.",
                 {{"job_id", job.id()}, {"cause", name}},
                 found == record.restarts_by_cause().end() ? 0 : found->second);
  }
}

}  // namespace

Metrics::Metrics()
    : recovery_seconds_(AddHistogram(histograms_, "ballast_recovery_seconds",
                                     "From a fault being known until training goes on.")),
      stall_seconds_(AddHistogram(histograms_, "ballast_checkpoint_stall_seconds",
                                  "How long training stood still for a checkpoint.")) {}

void Metrics::Observe(const Effects& effects) {
  for (const double seconds : effects.recovery_seconds) recovery_seconds_.Observe(seconds);
  for (const double seconds : effects.stall_seconds) stall_seconds_.Observe(seconds);
}

std::string Metrics::Render(const Cluster& cluster,
                            const std::map<std::string, int64_t>& job_counts) const {
  Page page;
  for (const auto& [id, record] : cluster.jobs()) AddJob(record, page);
  for (int state = v1::Job::QUEUED; state <= v1::Job::State_MAX; ++state) {
    const std::string name(v1::Job::State_Name(state));
    const auto found = job_counts.find(name);
    page.Gauge("ballast_jobs", "Jobs in the history, by state.", {{"state", name}},
               found == job_counts.end() ? 0 : static_cast<double>(found->second));
  }
  std::map<std::string, int> slots = {{"free", 0}, {"used", 0}, {"unavailable", 0}};
  for (const v1::Node& node : cluster.Nodes()) {
    const int used = node.used_cpu_slots() + node.used_gpus();
    slots["used"] += used;
    slots[node.state() == v1::Node::READY ? "free" : "unavailable"] +=
        node.cpu_slots() + node.gpus_size() - used;
  }
  for (const auto& [state, count] : slots) {
    page.Gauge("ballast_slots", "GPUs and CPU slots, by state.", {{"state", state}}, count);
  }
  const prometheus::TextSerializer text;
  return text.Serialize(page.Collect()) + text.Serialize(histograms_.Collect());
}

}  // namespace ballast
