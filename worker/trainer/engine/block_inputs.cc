#include "worker/trainer/engine/block_inputs.h"

namespace ballast {

void BlockInputs::Keep(int unit, const at::Tensor& input) {
  Entry& entry = entries_[unit];
  Settle(entry);
  entry.on_device = input;
  if (!offloads_) return;
  device_ = input.device();
  Entry& below = entries_[unit - 1];
  Settle(below);
  below.on_device.reset();
  // LibTorch hands pinned memory out again only once the copies that use it are done.
  entry.on_host = at::empty(input.sizes(), at::dtype(input.scalar_type()).pinned_memory(true));
  entry.moving = transfers_.Queue(Transfers::kToHost,
                                  [&] { entry.on_host.copy_(input, /*non_blocking=*/true); });
}

at::Tensor BlockInputs::Take(int unit) {
  Entry& entry = entries_[unit];
  Fetch(entry);
  Settle(entry);
  Fetch(entries_[unit - 1]);
  return std::exchange(entry, {}).on_device;
}

void BlockInputs::Settle(Entry& entry) const {
  if (entry.moving) transfers_.Await(*entry.moving);
  entry.moving.reset();
}

void BlockInputs::Fetch(Entry& entry) const {
  if (entry.on_device.defined() || !entry.on_host.defined()) return;
  entry.on_device =
      at::empty(entry.on_host.sizes(), at::device(device_).dtype(entry.on_host.scalar_type()));
  entry.moving = transfers_.Queue(Transfers::kToDevice,
                                  [&] { Transfers::Upload(entry.on_device, entry.on_host); });
}

}  // namespace ballast
