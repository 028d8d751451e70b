#include "server/metrics/metrics.h"

#include <prometheus/text_serializer.h>

#include <cmath>

#include "common/job/records.h"
#include "server/metrics/job_series.h"

namespace ballast {
namespace {

using Buckets = prometheus::Histogram::BucketBoundaries;

prometheus::Histogram& AddHistogram(prometheus::Registry& registry, const char* name,
                                    const char* help,
                                    const Buckets& seconds = {0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30,
                                                              100, 300, 1000}) {
  return prometheus::BuildHistogram().Name(name).Help(help).Register(registry).Add({}, seconds);
}

// One scrape's gauges and counters. A family is written out as soon as the next begins.
class Page {
 public:
  void Add(std::string_view name, const char* help,
           std::vector<prometheus::ClientMetric::Label> labels, double value) {
    if (family_.empty() || family_.front().name != name) {
      Flush();
      family_.push_back({.name = std::string(name),
                         .help = help,
                         .type = name.ends_with("_total") ? prometheus::MetricType::Counter
                                                          : prometheus::MetricType::Gauge,
                         .metric = {}});
    }
    prometheus::ClientMetric& sample = family_.front().metric.emplace_back();
    sample.label = std::move(labels);
    sample.gauge.value = sample.counter.value = value;
  }

  std::string& Flush() {
    return text_ += prometheus::TextSerializer().Serialize(std::exchange(family_, {}));
  }

 private:
  std::vector<prometheus::MetricFamily> family_;
  std::string text_;
};

void AddJobs(const std::vector<Metrics::Reading::Job>& jobs, Page& page) {
  for (const auto& job : jobs) {
    page.Add("ballast_job_info", "Always 1; joins a job's name and user to its id.",
             {{"job_id", job.id}, {"name", job.name}, {"user", job.user}}, 1);
  }
  for (const auto& job : jobs) {
    page.Add("ballast_job_state", "1, for the state that the job is in.",
             {{"job_id", job.id}, {"state", std::string(v1::Job::State_Name(job.state))}}, 1);
  }
  for (size_t index = 0; index < AllJobSeries().size(); ++index) {
    const JobSeries& series = AllJobSeries()[index];
    for (const auto& job : jobs) {
      if (std::isnan(job.values[index])) continue;
      std::vector<prometheus::ClientMetric::Label> labels = {{"job_id", job.id}};
      if (!series.cause.empty()) labels.insert(labels.begin(), {"cause", series.cause});
      page.Add(series.name, series.help, std::move(labels), job.values[index]);
    }
  }
  for (const auto& job : jobs) {
    for (const auto& [name, value] : job.logged) {
      page.Add("ballast_job_logged", "The newest value that the job's script has logged.",
               {{"job_id", job.id}, {"metric", name}}, value);
    }
  }
}

void AddNodes(const std::vector<v1::Node>& nodes, Page& page) {
  std::map<std::string, int> slots = {{"free", 0}, {"used", 0}, {"unavailable", 0}};
  for (const v1::Node& node : nodes) {
    page.Add("ballast_node_state", "1, for the state that the node is in.",
             {{"node", node.name()}, {"state", std::string(v1::Node::State_Name(node.state()))}},
             1);
    const int used = node.used_cpu_slots() + node.used_gpus();
    slots["used"] += used;
    slots[node.state() == v1::Node::READY ? "free" : "unavailable"] +=
        node.cpu_slots() + node.gpus_size() - used;
  }
  for (const auto& [state, count] : slots) {
    page.Add("ballast_slots", "GPUs and CPU slots, by state.", {{"state", state}}, count);
  }
}

}  // namespace

Metrics::Metrics()
    : recovery_seconds_(AddHistogram(histograms_, "ballast_recovery_seconds",
                                     "From a fault being known until training goes on.")),
      stall_seconds_(AddHistogram(histograms_, "ballast_checkpoint_stall_seconds",
                                  "How long training stood still for a checkpoint.")),
      queue_seconds_(AddHistogram(histograms_, "ballast_queue_wait_seconds",
                                  "How long a prepared job waited for its slots.",
                                  {0.1, 1, 10, 60, 300, 1800, 3600, 14400, 43200, 86400})) {}

void Metrics::Observe(const Effects& effects) {
  for (const double seconds : effects.recovery_seconds) recovery_seconds_.Observe(seconds);
  for (const double seconds : effects.stall_seconds) stall_seconds_.Observe(seconds);
  for (const double seconds : effects.queue_seconds) queue_seconds_.Observe(seconds);
}

Metrics::Reading Metrics::Read(const Cluster& cluster, absl::Time now) {
  Reading reading{.jobs = {}, .nodes = cluster.Nodes()};
  for (const auto& [id, record] : cluster.jobs()) {
    const v1::Job& job = record.job();
    reading.jobs.push_back({.id = id,
                            .name = job.name(),
                            .user = job.user(),
                            .state = job.state(),
                            .values = {},
                            .logged = LoggedIn(job)});
    for (const JobSeries& series : AllJobSeries())
      reading.jobs.back().values.push_back(series.read(record, now));
  }
  return reading;
}

std::string Metrics::Render(const Reading& reading,
                            const std::map<std::string, int64_t>& job_counts) const {
  Page page;
  AddJobs(reading.jobs, page);
  for (int state = v1::Job::QUEUED; state <= v1::Job::State_MAX; ++state) {
    const std::string name(v1::Job::State_Name(state));
    const auto found = job_counts.find(name);
    page.Add("ballast_jobs", "Jobs in the history, by state.", {{"state", name}},
             found == job_counts.end() ? 0 : static_cast<double>(found->second));
  }
  AddNodes(reading.nodes, page);
  return page.Flush() + prometheus::TextSerializer().Serialize(histograms_.Collect());
}

}  // namespace ballast
