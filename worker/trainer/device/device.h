#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "ballast/v1/rank.pb.h"
#include "worker/trainer/base/torch.h"
#include "worker/trainer/device/capability.h"
#include "worker/trainer/device/host_copy.h"

namespace ballast {

// A rank's CPU slot or GPU. Opening one configures the whole process.
class Device {
 public:
  static absl::StatusOr<Device> Open(const v1::RankCommand::Start& start);

  at::Device get() const { return device_; }
  // The GPU's memory, or the slot's share of the node's.
  int64_t memory_bytes() const { return memory_bytes_; }
  // What its tensors may take, as things stood at LimitMemory.
  int64_t free_bytes() const { return free_bytes_; }
  // What other processes leave them now.
  int64_t RoomBytes() const;
  // A GPU's share of its host's memory.
  int64_t host_memory_bytes() const { return host_memory_bytes_; }
  // 0 for a CPU.
  int compute_capability() const { return compute_capability_; }
  // What an fp16 step is redone in when no scale can help.
  at::ScalarType wide_type() const {
    return IsAmpereOrLater(compute_capability_) ? at::kBFloat16 : at::kFloat;
  }

  // From now on it does only what a card of that capability could.
  void LimitCapability(int capability) { compute_capability_ = capability; }
  // Holds a GPU's tensors to the spec's limit, and to what the context, NCCL and other processes
  // leave. Call it once NCCL has connected.
  void LimitMemory(const v1::JobSpec& spec);
  // Has a GPU's rank work on the host with its share of the cores.
  void UseHostCores() const;
  int64_t PeakTensorBytes() const;
  // The numbers behind an out-of-memory error, where the allocator gave them.
  std::optional<v1::RankFailure::Memory> RefusedAllocation() const;
  // For the random operations that follow on this device.
  void Seed(uint64_t seed) const;

  // A few values, once the work queued so far is done. It waits for no HostCopy.
  at::Tensor Read(const at::Tensor& values) const;
  // The tensors are all on the device, or all on the host.
  static std::unique_ptr<HostCopy> MakeHostCopy(const std::vector<at::Tensor>& tensors,
                                                std::span<char> out);

 private:
  explicit Device(at::Device device) : device_(device) {}

  at::Device device_;
  int64_t memory_bytes_ = 0;
  int64_t free_bytes_ = INT64_MAX;
  int64_t host_memory_bytes_ = 0;
  int host_cores_ = 0;
  int compute_capability_ = 0;
};

}  // namespace ballast
