// What the ranks of an attempt must do alike, whatever devices they have. Both are collective.
#pragma once

#include "worker/trainer/device/device.h"
#include "worker/trainer/engine/agent_link.h"
#include "worker/trainer/model/model.h"
#include "worker/trainer/sharding/collectives.h"

namespace ballast {

// Holds `device` to what the oldest card can do. Returns the job with the kernels that work on all.
v1::Assignment AgreeOnDevices(v1::Assignment job, Device& device, Collectives& ranks,
                              AgentLink& agent);

// The job's, or if it has none yet, one that fits on every rank.
v1::Layout AgreeOnLayout(const Model& model, const v1::Assignment& job, const Device& device,
                         Collectives& ranks);

}  // namespace ballast
