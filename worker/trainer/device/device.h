#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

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
  at::ScalarType wide_type() const { return is_ampere_or_later_ ? at::kBFloat16 : at::kFloat; }
  bool has_cuda_flash_attention() const { return is_ampere_or_later_; }

  int64_t PeakTensorBytes() const;
  // The numbers behind an out-of-memory error, where the allocator gave them.
  std::optional<v1::RankFailure::Memory> RefusedAllocation() const;
  // For the random operations that follow on this device.
  void Seed(uint64_t seed) const;

  // Readies host memory to be copied to, once. It may take a while, on any thread.
  void ReadyHostMemory(std::span<char> memory) const;
  // Returns a function, for another thread, that copies contiguous tensors end to end, as they
  // are once the work queued so far is done. They must not change until it has returned.
  std::function<void()> PlanCopyToHost(const std::vector<at::Tensor>& tensors, char* out) const;

 private:
  explicit Device(at::Device device) : device_(device) {}

  at::Device device_;
  int64_t memory_bytes_ = 0;
  bool is_ampere_or_later_ = false;
};

// CUDA, cuBLAS, cuDNN and NCCL allocate for themselves, and say only in words that they could not.
bool SaysOutOfMemory(std::string_view error);

}  // namespace ballast
