// What people are told about layouts, by the server and by `ballast check` alike.
#pragma once

#include <string>

#include "ballast/v1/plan.pb.h"

namespace ballast {

// Whether another process must be holding memory, since a rank has clearly less than its budget.
inline bool IsCrowded(int64_t room_bytes, int64_t budget_bytes) {
  return room_bytes > 0 && room_bytes < budget_bytes / 50 * 49;
}

// As "micro-batch 8 -> 4 and recomputed activations".
std::string LayoutChanges(const v1::Layout& from, const v1::Layout& to);

// Lists those that fit in `limit_bytes`; or if none does, all. A job that `exists` can be resumed.
std::string DescribeRemedies(const google::protobuf::RepeatedPtrField<v1::Remedy>& remedies,
                             int64_t limit_bytes, bool exists);

}  // namespace ballast
