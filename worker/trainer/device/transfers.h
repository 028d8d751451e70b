// Moves tensors between the host and a GPU beside its arithmetic, on a stream for each direction.
#pragma once

#include <c10/core/Event.h>

#include <array>

#include "absl/functional/function_ref.h"
#include "worker/trainer/base/torch.h"

namespace ballast {

class Transfers {
 public:
  enum Direction : uint8_t { kToDevice, kToHost };

  explicit Transfers(at::Device device);

  // What `work` queues goes on that direction's stream, after all that has been queued for the
  // arithmetic. The device tensors that it uses must live until Await has had the event.
  c10::Event Queue(Direction direction, absl::FunctionRef<void()> work) const;
  // The arithmetic that is queued from now on comes after the event. The host does not wait.
  void Await(const c10::Event& event) const;

  // For `work`: from pinned memory, to any type. They take little of the device's memory.
  static void Upload(const at::Tensor& to, const at::Tensor& from);
  static void UploadAndAdd(const at::Tensor& to, const at::Tensor& from);

 private:
  at::Device device_;
  std::array<c10::Stream, 2> streams_;
};

}  // namespace ballast
