// What the ranks of an attempt must do alike, whatever devices they have. All are collective.
#pragma once

#include "worker/trainer/device/device.h"
#include "worker/trainer/engine/agent_link.h"
#include "worker/trainer/memory/ladder.h"
#include "worker/trainer/sharding/collectives.h"

namespace ballast {

// Holds `device` to what the oldest card can do. Returns the job with the kernels that work on all.
v1::Assignment AgreeOnDevices(v1::Assignment job, Device& device, Collectives& ranks,
                              AgentLink& agent);

// Those that the job has had so far, since another number would round differently.
int AgreeOnThreads(const v1::RankCommand::Start& start, const Device& device, Collectives& ranks);

// The least of any rank, if no other process used its device.
Budget AgreeOnBudget(const v1::JobSpec& spec, const Device& device, Collectives& ranks);

// Of the job's layout; or if it has none yet, of one that fits in what every rank has now.
v1::Sizing AgreeOnSizing(const Workload& work, const v1::Layout& layout, const Budget& budget,
                         const Device& device, Collectives& ranks, AgentLink& agent);

}  // namespace ballast
