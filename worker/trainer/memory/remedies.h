#pragma once

#include "worker/trainer/memory/ladder.h"

namespace ballast {

// What would save memory and is the user's to choose, since it changes the result or takes other
// machines. Each has the figures of the layout that it would start on.
google::protobuf::RepeatedPtrField<v1::Remedy> FindRemedies(const Workload& work,
                                                            const Budget& budget);

}  // namespace ballast
