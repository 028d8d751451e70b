#include "worker/trainer/device/transfers.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace ballast {
namespace {

c10::Stream CurrentStream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

c10::Stream SideStream(at::Device device) {
  return device.is_cpu()
             ? CurrentStream(device)
             : c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
}

template <typename Use>
void UploadInChunks(const at::Tensor& to, const at::Tensor& from, const Use& use) {
  constexpr int64_t kElements = 4 << 20;
  for (int64_t begin = 0; begin < to.numel(); begin += kElements) {
    use(to.slice(0, begin, begin + kElements),
        from.slice(0, begin, begin + kElements)
            .to(to.device(), from.scalar_type(), /*non_blocking=*/true));
  }
}

}  // namespace

Transfers::Transfers(at::Device device)
    : device_(device), streams_{SideStream(device), SideStream(device)} {}

c10::Event Transfers::Queue(Direction direction, absl::FunctionRef<void()> work) const {
  const c10::Stream& side = streams_[direction];
  c10::Event before(device_.type());
  before.record(CurrentStream(device_));
  before.block(side);
  const c10::StreamGuard on_side(side);
  work();
  c10::Event after(device_.type());
  after.record(side);
  return after;
}

void Transfers::Await(const c10::Event& event) const { event.block(CurrentStream(device_)); }

void Transfers::Upload(const at::Tensor& to, const at::Tensor& from) {
  if (to.scalar_type() == from.scalar_type()) {
    to.copy_(from, /*non_blocking=*/true);
    return;
  }
  UploadInChunks(to, from, [](const at::Tensor& ours, const at::Tensor& x) { ours.copy_(x); });
}

void Transfers::UploadAndAdd(const at::Tensor& to, const at::Tensor& from) {
  UploadInChunks(to, from, [](const at::Tensor& ours, const at::Tensor& x) { ours.add_(x); });
}

}  // namespace ballast
