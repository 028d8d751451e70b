// The series that each job has, besides ballast_job_info and ballast_job_state.
#pragma once

#include <functional>
#include <vector>

#include "absl/time/time.h"
#include "ballast/v1/store.pb.h"

namespace ballast {

struct JobSeries {
  // A counter's ends in _total. Entries of one name are next to each other.
  const char* name;
  const char* help;
  // NaN while the job has none.
  std::function<double(const v1::JobRecord&, absl::Time now)> read;
  // The label `cause`, if not empty.
  std::string cause = {};
};

const std::vector<JobSeries>& AllJobSeries();

}  // namespace ballast
