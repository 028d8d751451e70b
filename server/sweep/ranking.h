// Which of a sweep's trials are the better. Pure.
#pragma once

#include <functional>

#include "ballast/v1/store.pb.h"

namespace ballast {

// Null for a job that has been deleted.
using FindTrial = std::function<const v1::JobRecord*(const std::string& id)>;

// With what its jobs say filled in, and its trials in order.
v1::Sweep Standings(const v1::SweepRecord& record, const FindTrial& find);

// Those of `racing` that a round of halving pauses.
std::vector<std::string> Losers(const v1::SweepRecord& record, std::vector<const v1::Job*> racing);

// For JobRecord.pause_divisor, in the round that is under way.
int64_t PauseDivisor(const v1::SweepRecord& record);

}  // namespace ballast
