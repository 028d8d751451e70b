// A job file's `sweep` section: its defaults, its checks and its trials.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "ballast/v1/spec.pb.h"

namespace ballast {

inline constexpr int kMostTrials = 256;

// Fills in defaults, then checks it as CompleteSpec does a job.
absl::Status CompleteSweep(v1::SweepSpec& sweep);

// For each trial of a complete sweep, its values by field, as for --set. A pure function.
std::vector<std::map<std::string, std::string>> TrialsOf(const v1::SweepSpec& sweep);

}  // namespace ballast
