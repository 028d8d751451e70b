// The numbers by which jobs are filtered, sorted, compared and ranked.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ballast/v1/records.pb.h"

namespace ballast {

inline constexpr std::string_view kLoggedPrefix = "logged.";
// In Step.logged.
inline constexpr char kTokenAccuracy[] = "token_accuracy";

// Those that every job may have, most telling first.
const std::vector<std::string>& ResultNames();
bool IsResultName(const std::string& name);

// Of those, the ones that it has; and logged.NAME for each of its own.
std::map<std::string, double> ResultsOf(const v1::Job& job);

// As "validation loss 0.94 (best 0.91 at step 30, baseline 1.52), ...". Empty if it has none.
std::string DescribeResults(const v1::Results& results);

// Of a sweep that has ended.
std::string DescribeOutcome(const v1::Sweep& sweep);

// To four decimals; empty for none.
std::string FormatLoss(bool present, double loss);

}  // namespace ballast
