#pragma once

#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <map>
#include <string>

#include "server/core/cluster.h"

namespace ballast {

// What /metrics shows. Job series are drawn afresh from the jobs' records at each
// scrape, so they agree with the history and survive a restart of the server.
class Metrics {
 public:
  Metrics();

  void Observe(const Effects& effects);
  // `job_counts` is by the state's name.
  std::string Render(const Cluster& cluster,
                     const std::map<std::string, int64_t>& job_counts) const;

 private:
  prometheus::Registry histograms_;
  prometheus::Histogram& recovery_seconds_;
  prometheus::Histogram& stall_seconds_;
};

}  // namespace ballast
