// A job's settings in a few words each, for `show` and for a model card.
#pragma once

#include <string>
#include <vector>

#include "ballast/v1/records.pb.h"

namespace ballast {

// Each is a heading and its text: the model, its adapter, the data and the optimizer.
std::vector<std::pair<std::string, std::string>> DescribeTraining(const v1::Job& job);

// "fp16", or "fp16 to step 10, then fp32"; empty if the spec has none.
std::string DescribePrecision(const v1::Job& job);

}  // namespace ballast
