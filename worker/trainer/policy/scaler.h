// The loss scaler: a plain value, and a pure function from one to the next.
#pragma once

#include <optional>

#include "ballast/v1/records.pb.h"
#include "ballast/v1/spec.pb.h"

namespace ballast {

// The scaler that a run starts or resumes with. `saved` is empty at step 0.
// Outside fp16 the scale is 1.
v1::Scaler StartingScaler(const v1::JobSpec& spec, const v1::Scaler& saved);

// The scale to replay a batch at after `scale` overflowed; none at the minimum.
std::optional<double> LowerScale(const v1::LossScaleSpec& spec, double scale);

// After a batch whose gradients did or did not overflow at the lasting scale.
// However many replays it took, the lasting scale halves at most once.
v1::Scaler NextScaler(const v1::LossScaleSpec& spec, v1::Scaler scaler, bool overflowed);

}  // namespace ballast
