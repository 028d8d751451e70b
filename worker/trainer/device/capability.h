#pragma once

namespace ballast {

// Such a card has bf16 and flash attention. A CPU's compute capability is 0.
constexpr bool IsAmpereOrLater(int compute_capability) { return compute_capability >= 80; }

}  // namespace ballast
