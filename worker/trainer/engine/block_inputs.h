#pragma once

#include <optional>
#include <vector>

#include "worker/trainer/device/transfers.h"

namespace ballast {

// The inputs of the blocks that are recomputed, from the forward pass to the backward. If it
// `offloads`, each goes to the host while its block runs, and comes back while the one above does.
class BlockInputs {
 public:
  BlockInputs(int units, bool offloads, const Transfers& transfers)
      : entries_(units), offloads_(offloads), transfers_(transfers) {}

  void Keep(int unit, const at::Tensor& input);
  at::Tensor Take(int unit);

 private:
  struct Entry {
    at::Tensor on_device;
    at::Tensor on_host;
    std::optional<c10::Event> moving;
  };

  void Settle(Entry& entry) const;
  void Fetch(Entry& entry) const;

  std::vector<Entry> entries_;
  bool offloads_;
  const Transfers& transfers_;
  at::Device device_ = at::kCPU;
};

}  // namespace ballast
