#include "worker/trainer/device/device.h"

#include <c10/core/AutogradState.h>

#include <cstdlib>
#include <cstring>

#include "common/base/status.h"
#include "common/job/spec.h"
#include "worker/trainer/device/cpu_allocator.h"
#include "worker/trainer/device/cuda.h"

namespace ballast {
namespace {

class CpuCopy final : public HostCopy {
 public:
  CpuCopy(std::vector<at::Tensor> tensors, std::span<char> out)
      : tensors_(std::move(tensors)), out_(out) {}

  void Run() override {
    // Reading maps many pages at each fault, where the copy's writes would map one.
    constexpr size_t kPageBytes = 4096;
    for (size_t at = 0; !mapped_ && at < out_.size(); at += kPageBytes) {
      [[maybe_unused]] const char touched = *static_cast<volatile char*>(&out_[at]);
    }
    mapped_ = true;
    char* next = out_.data();
    for (const at::Tensor& tensor : tensors_) {
      std::memcpy(next, tensor.const_data_ptr(), tensor.nbytes());
      next += tensor.nbytes();
    }
  }

 private:
  std::vector<at::Tensor> tensors_;
  std::span<char> out_;
  bool mapped_ = false;
};

}  // namespace

absl::StatusOr<Device> Device::Open(const v1::RankCommand::Start& start) {
  const v1::JobSpec& spec = start.assignment().spec();
  at::set_num_threads(1);
  Device device{at::Device(start.device())};
  if (device.device_.is_cpu()) {
    CountCpuTensors(MemoryLimitBytes(spec));
    device.memory_bytes_ = start.slot_memory_bytes();
    return device;
  }

  // A GPU's own autograd thread would free a layer's tensors some time after the layer has
  // returned.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  if (spec.training().deterministic()) {
    // cuBLAS reads this when it starts, and is repeatable only with a fixed workspace.
    setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*replace=*/0);
    at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
    at::globalContext().setDeterministicFillUninitializedMemory(false);
  }
  ASSIGN_OR_RETURN(const v1::Gpu gpu, OpenCuda(device.device_.index()));
  if (spec.training().precision() == "bf16" && !IsAmpereOrLater(gpu.compute_capability())) {
    return Invalid("training.precision is bf16, which the ", gpu.name(), " lacks. Use fp16.");
  }
  device.memory_bytes_ = gpu.memory_bytes();
  device.compute_capability_ = gpu.compute_capability();
  device.host_memory_bytes_ = start.gpu_host_memory_bytes();
  device.host_cores_ = start.gpu_host_cores();
  return device;
}

void Device::LimitMemory(const v1::JobSpec& spec) {
  if (device_.is_cpu()) return;
  const int64_t limit = MemoryLimitBytes(spec);
  free_bytes_ = std::min(RoomBytes(), limit > 0 ? limit : INT64_MAX);
  LimitCudaTensors(device_.index(), free_bytes_);
}

int64_t Device::RoomBytes() const {
  return device_.is_cpu() ? INT64_MAX : CudaRoomBytes(device_.index());
}

void Device::UseHostCores() const {
  if (!device_.is_cpu()) at::set_num_threads(std::max(at::get_num_threads(), host_cores_));
}

int64_t Device::PeakTensorBytes() const {
  return device_.is_cpu() ? PeakCpuTensorBytes() : PeakCudaTensorBytes(device_.index());
}

std::optional<v1::RankFailure::Memory> Device::RefusedAllocation() const {
  const v1::RankFailure::Memory memory =
      device_.is_cpu() ? RefusedCpuAllocation() : RefusedCudaAllocation();
  return memory.asked_bytes() > 0 ? std::optional(memory) : std::nullopt;
}

at::Tensor Device::Read(const at::Tensor& values) const {
  return device_.is_cpu() ? values : ReadFromCuda(values);
}

std::unique_ptr<HostCopy> Device::MakeHostCopy(const std::vector<at::Tensor>& tensors,
                                               std::span<char> out) {
  const bool on_host = tensors.empty() || tensors.front().is_cpu();
  return on_host ? std::make_unique<CpuCopy>(tensors, out) : MakeCudaCopy(tensors, out);
}

void Device::Seed(uint64_t seed) const {
  at::Generator generator = at::globalContext().defaultGenerator(device_);
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(seed);
}

}  // namespace ballast
