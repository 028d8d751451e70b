#pragma once

#include "worker/trainer/base/torch.h"
#include "worker/trainer/model/network.h"
#include "worker/trainer/model/weight_files.h"

namespace ballast {

// The values that parameters have at step 0: from their files, or random ones
// that depend on the seed and the parameter's name alone.
class InitialWeights {
 public:
  InitialWeights(const Model& model, const WeightFiles& files, TransformersModel* module,
                 int32_t seed)
      : model_(model), files_(files), module_(module), seed_(seed) {}

  // Fills the one-dimensional `out`, of any type and on any device, with the
  // flattened parameter from element `begin`: as training sees it, so dequantised if it is
  // quantised.
  absl::Status Fill(const Parameter& parameter, int64_t begin, const at::Tensor& out) const;
  // The whole of one that is quantised, on the host.
  absl::StatusOr<at::Tensor> Groups(const Parameter& parameter) const;

 private:
  absl::Status FillUnquantized(const Parameter& parameter, int64_t begin,
                               const at::Tensor& out) const;
  // Elements from chunk * kChunkElements.
  absl::StatusOr<at::Tensor> Chunk(const Parameter& parameter, int64_t chunk) const;

  const Model& model_;
  const WeightFiles& files_;
  // Null for a native model.
  TransformersModel* module_;
  int32_t seed_;
};

}  // namespace ballast
