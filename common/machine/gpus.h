// This machine's GPUs. Where there is a driver these ask the trainer, which takes seconds. What is
// wrong comes back as problems, for people, and never stops a node from offering its CPUs.
#pragma once

#include "ballast/v1/rank.pb.h"

namespace ballast {

// Those that the trainer's build sees. It uses none of them.
v1::DeviceList FindGpus();

// Computes on each, and moves those that fail among the problems.
v1::DeviceList TryGpus(const v1::DeviceList& found);

}  // namespace ballast
