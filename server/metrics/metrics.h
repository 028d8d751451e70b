#pragma once

#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <map>
#include <string>

#include "server/cluster/cluster.h"

namespace ballast {

// What /metrics shows. Job series are drawn afresh from the jobs' records at each
// scrape, so they agree with the history and survive a restart of the server.
class Metrics {
 public:
  Metrics();

  // What a scrape needs of the cluster, so that the cluster need not wait for the rest.
  struct Reading {
    struct Job {
      std::string id, name, user;
      v1::Job::State state = v1::Job::STATE_UNSPECIFIED;
      // NaN where it has none.
      std::vector<double> values;
      std::map<std::string, double> logged;
    };
    std::vector<Job> jobs;
    std::vector<v1::Node> nodes;
  };

  void Observe(const Effects& effects);
  static Reading Read(const Cluster& cluster, absl::Time now);
  // `job_counts` is by the state's name.
  std::string Render(const Reading& reading,
                     const std::map<std::string, int64_t>& job_counts) const;

 private:
  prometheus::Registry histograms_;
  prometheus::Histogram& recovery_seconds_;
  prometheus::Histogram& stall_seconds_;
  prometheus::Histogram& queue_seconds_;
};

}  // namespace ballast
