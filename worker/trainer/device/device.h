#pragma once

#include "absl/status/statusor.h"
#include "ballast/v1/rank.pb.h"
#include "worker/trainer/torch.h"

namespace ballast {

// A rank's CPU slot or GPU. Opening one configures the whole process.
class Device {
 public:
  static absl::StatusOr<Device> Open(const v1::RankCommand::Start& start);

  at::Device get() const { return device_; }
  // The GPU's memory, or the slot's share of the node's.
  int64_t memory_bytes() const { return memory_bytes_; }
  // What an fp16 step is redone in when no scale can help.
  at::ScalarType wide_type() const { return wide_type_; }

  int64_t PeakTensorBytes() const;
  // For the random operations that follow on this device.
  void Seed(uint64_t seed) const;

 private:
  explicit Device(at::Device device) : device_(device) {}

  at::Device device_;
  int64_t memory_bytes_ = 0;
  at::ScalarType wide_type_ = at::kFloat;
};

}  // namespace ballast
