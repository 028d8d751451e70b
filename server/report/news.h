#pragma once

#include "ballast/v1/report.pb.h"
#include "server/store/store.h"

namespace ballast {

// The next of a job's steps that a tracker lacks, of those that will not change any more.
v1::Delivery NewsOf(Store& store, const v1::JobRecord& record, int after_step);

// The step that the tracker has once it has taken that.
int LastStepIn(const v1::Delivery& delivery);

}  // namespace ballast
